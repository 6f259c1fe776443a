"""Switches an output from its live results to the verified ones in staging, resumably.

A switch is committed when it is recorded in a live directory's lock. From then on every step can be
repeated, so whichever run comes next finishes a switch that was killed.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from quantcal_api import locations
from quantcal_worker.common.digests import digest_of_bytes
from quantcal_worker.plan.types import OutputKind, RunId
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.output_dir import OutputDir, OutputLock, PendingSwitch, is_same_run

REPORTS: Final = (locations.REPORT_PAGE, locations.REPORT_DATA)

_MOVES_AT_ONCE: Final = 64
"""Many files move at once, because in a bucket each is a copy that the store makes itself."""


@dataclass(frozen=True)
class OutputDirs:
    """The live directory that users read, and the staging one in which it is replaced."""

    live: OutputDir
    staging: OutputDir

    def for_run(self, run_id: RunId) -> OutputDir:
        """Returns the directory that this run writes to."""
        holder = self.live.read_lock()
        if is_same_run(run_id, holder):
            return self.live
        has_results = self.live.is_complete and not (holder and holder.state == "rejected")
        if has_results or is_same_run(run_id, self.staging.read_lock()):
            return self.staging
        return self.live

    def acquire(self, lock: OutputLock, *, overwrite: bool) -> None:
        output_dir = self.for_run(lock)
        if output_dir is self.staging and not overwrite:
            self.live.check_available(lock)
        output_dir.acquire(lock, overwrite=overwrite)

    @property
    def locks(self) -> list[OutputLock]:
        return list(filter(None, (self.live.read_lock(), self.staging.read_lock())))


@dataclass(frozen=True)
class OutputSwitch:
    dirs: Mapping[OutputKind, OutputDirs]
    root: Folder
    staging: Folder
    """The folder in which the new reports wait, until they move to `root`."""

    def switch(self, owners: dict[OutputKind, RunId]) -> None:
        """Makes these runs' staged results live. They must be complete, with their reports."""
        report = digest_of_bytes([self.staging.read(locations.REPORT_DATA)])
        self._commit(list(owners)[-1], PendingSwitch(owners=owners, report=report, obsolete=[]))
        self.finish()

    def finish(self) -> None:
        """Completes the switch that a live directory's lock records, if there is one.

        A job that shares only one of the directories with the killed job completes that one alone.
        """
        locks = (pair.live.read_lock() for pair in self.dirs.values())
        if not (switch := next((each.switch for each in locks if each and each.switch), None)):
            return
        # The reports and the markers are read first and written last, so that two runs may finish
        # one switch at once.
        final_writes, moving = self._reports(switch.report), []
        for kind in self.dirs.keys() & switch.owners.keys():
            self._commit(kind, switch)
        for kind, pair in self.dirs.items():
            if is_same_run(pair.live.read_lock(), switch.owners.get(kind)):
                try:
                    marker = pair.staging.folder.read(pair.live.marker)
                except FileNotFoundError:
                    _end_without_staging(pair.live)
                    final_writes = [each for each in final_writes if each[0] is not self.root]
                else:
                    final_writes.append((pair.live.folder, pair.live.marker, marker))
                    moving.append(pair)
        for folder, name, _ in reversed(final_writes):
            folder.delete([name])
        for pair in moving:
            _move_in(pair)
        for folder, name, content in final_writes:
            folder.write(name, content)
        for pair in moving:
            if lock := pair.live.read_lock():
                pair.live.update_lock(lock, switch=None, state="kept")
        self.discard_switched()

    def discard_switched(self) -> None:
        """Removes what is left in staging of results that are live now."""
        for pair in self.dirs.values():
            if is_same_run(pair.live.read_lock(), pair.staging.read_lock()):
                self.staging.delete(REPORTS)
                pair.staging.clear()
        if not any(pair.staging.read_lock() for pair in self.dirs.values()):
            self.staging.tidy()

    def _reports(self, sha256: str) -> list[tuple[Folder, str, bytes]]:
        """Returns the staged reports and their destination, if they are the switch's own."""
        with suppress(FileNotFoundError):
            contents = {name: self.staging.read(name) for name in REPORTS}
            if digest_of_bytes([contents[locations.REPORT_DATA]]) == sha256:
                return [(self.root, name, content) for name, content in contents.items()]
        return []

    def _commit(self, kind: OutputKind, switch: PendingSwitch) -> None:
        """Records the switch in the live directory's lock, which thereby becomes the new run's."""
        pair = self.dirs[kind]
        new, old = pair.staging.read_lock(), pair.live.read_lock()
        if new and is_same_run(new, switch.owners[kind]) and not is_same_run(new, old):
            obsolete = sorted(set(pair.live.replaceable()) - set(new.files))
            pair.live.write_lock(
                new.replace(switch=switch.replace(obsolete=obsolete, previous=old))
            )


def _end_without_staging(live: OutputDir) -> None:
    """Ends a switch whose staged files are gone, moved in by another run or deleted."""
    lock = live.read_lock()
    if not (lock and lock.switch):
        return
    present = live.folder.files(recursive=True)
    if live.marker not in present:
        live.abandon([*lock.files, *lock.switch.obsolete])
    elif all(
        name in present and digest_of_bytes(live.folder.stream(name)) == sha256
        for name, sha256 in lock.hashes.items()
    ):
        live.update_lock(lock, switch=None, state="kept")
    # The marker is the first file to go, so the old results are still whole.
    elif lock.switch.previous:
        live.write_lock(lock.switch.previous)
    else:
        live.drop_lock()


def _move_in(pair: OutputDirs) -> None:
    lock = pair.live.read_lock()
    if not (lock and lock.switch):
        return

    def move(name: str) -> None:
        with suppress(FileNotFoundError):  # Another run has moved the file already.
            pair.staging.folder.move(name, pair.live.folder)

    pair.live.folder.delete(lock.switch.obsolete)
    with ThreadPoolExecutor(_MOVES_AT_ONCE) as pool:
        list(pool.map(move, sorted(set(lock.files) - {pair.live.marker})))
