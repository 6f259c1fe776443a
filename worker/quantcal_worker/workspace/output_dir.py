"""Locks a directory of artifacts, or of a checkpoint, for the one run whose files it holds.

The lock is a hidden JSON file in the directory. It stays after the run has ended, and so tells
later jobs whose results they have found.
"""

from dataclasses import dataclass
from typing import Any, Final, Literal

from pydantic import Field, ValidationError

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.loader_files import affects_loading
from quantcal_worker.plan.types import OutputKind, RunId, SearchRecord, lock_file
from quantcal_worker.statistics.file_names import MANIFEST, STATISTICS
from quantcal_worker.storage import Folder

OVERWRITE_ADVICE = (
    "Choose another output, or replace what is there by setting output.overwrite (--overwrite on "
    "the command line)"
)
_MARKERS: Final[dict[OutputKind, str]] = {"calibration": MANIFEST, "model": CONFIG}
_WITH_OTHER_SETTINGS: Final[dict[OutputKind, str]] = {
    "calibration": "artifacts that were made with other calibration settings",
    "model": "a checkpoint that was made with other quantization settings or side files",
}


class PendingSwitch(ApiModel):
    """Marks a live directory whose new files have passed, and are being moved in."""

    owners: dict[OutputKind, RunId]
    """The directories that change together, and the run whose files each of them gets."""
    report: str
    """The SHA-256 of the new report.json."""
    obsolete: list[str]
    """The old run's files that no new one replaces."""
    previous: "OutputLock | None" = None
    """The old run's lock, which is put back if the new files are lost before the switch."""


class OutputLock(RunId):
    format_version: Literal[1, 2] = 2
    alias: RunId | None = None
    """See `Plan.alias`."""
    files: list[str]
    """The files that the run may write here."""
    state: Literal["pending", "rejected", "kept"] = "kept"
    """Whether the run has yet to end, has failed verification, or has succeeded."""
    hashes: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file, as it was written."""
    extras: list[str] = Field(default_factory=list)
    """Files that format version 1 published and no loader needs. Their user may delete them."""
    damaged: list[str] = Field(default_factory=list)
    """The files that verification found to differ from their hashes, or that a search changes."""
    search: SearchRecord | None = None
    switch: PendingSwitch | None = None


def is_same_run(one: RunId | None, other: RunId | None) -> bool:
    if one is None or other is None:
        return False
    return (one.fingerprint, one.recipe) == (other.fingerprint, other.recipe)


@dataclass(frozen=True)
class OutputDir:
    folder: Folder
    kind: OutputKind

    @property
    def marker(self) -> str:
        """The file that is written last, and so shows that the other files are whole."""
        return _MARKERS[self.kind]

    @property
    def is_complete(self) -> bool:
        return self.marker in self.folder.files()

    def read_lock(self) -> OutputLock | None:
        """Returns None if there is no lock file, or if it is no longer JSON."""
        try:
            return OutputLock.model_validate_json(self.folder.read(self._lock_file))
        except FileNotFoundError:
            return None
        except ValidationError as error:
            if error.errors()[0]["type"] == "json_invalid":
                return None
            raise StageError(
                Cause.OUTPUT_TAKEN,
                f"{self.folder.uri}/{self._lock_file} is damaged or from a newer quantcal",
            ) from error

    def check_available(self, lock: OutputLock) -> None:
        """Refuses the directory unless it is empty, this run's own, or a rejected run's."""
        holder = self.read_lock()
        if holder is None:
            if strays := [name for name in self.folder.files() if not name.startswith(".")]:
                raise self._taken_error(f"files that no job wrote, such as {min(strays)}")
        elif holder.state == "rejected":
            return
        elif holder.fingerprint != lock.fingerprint:
            raise self._taken_error(
                "the results of another model, other data or other engine settings"
            )
        elif holder.recipe != lock.recipe:
            raise self._taken_error(_WITH_OTHER_SETTINGS[self.kind])

    def acquire(self, lock: OutputLock, *, overwrite: bool) -> None:
        """Locks the directory, and deletes another run's files if they may be replaced."""
        holder = self.read_lock()
        if holder and is_same_run(lock, holder):
            self._resume(lock, holder)
        elif overwrite or (holder and holder.state == "rejected") or self._has_damaged_lock:
            # Abandoning the directory first stops the old run's writers. The new lock comes last,
            # so that old files are never found under it.
            files = list(dict.fromkeys([self.marker, *lock.files, *self.replaceable()]))
            self.abandon(files)
            present = self.folder.files(recursive=True)
            self.folder.delete(name for name in files if name in present)
            self.write_lock(lock)
        else:
            self.folder.create(self._lock_file, _encoded(lock))
            if not is_same_run(lock, self.read_lock()):
                raise self._taken_error("the lock of a job that started at the same time")

    def keeps_files(self, lock: OutputLock) -> bool:
        """Tells whether the files here are this run's, and will stay when it acquires the lock."""
        holder = self.read_lock()
        if holder is None or not is_same_run(lock, holder):
            return False
        return set(holder.files) <= set(lock.files) or self.is_complete

    def require_lock(self, run_id: RunId) -> OutputLock:
        """Returns this run's lock, or fails. Call it before each write: a job may take over."""
        holder = self.read_lock()
        if holder is None or not is_same_run(run_id, holder):
            raise StageError(Cause.OUTPUT_TAKEN, f"another job has taken over {self.folder.uri}")
        return holder

    def update_lock(self, run_id: RunId, **fields: Any) -> None:
        holder = self.require_lock(run_id)
        if (amended := holder.replace(**fields)) != holder:
            self.write_lock(amended)

    def write_lock(self, lock: OutputLock) -> None:
        self.folder.write(self._lock_file, _encoded(lock))

    def abandon(self, files: list[str]) -> None:
        """Leaves the directory to no run. The next run that acquires it deletes these files."""
        self.write_lock(OutputLock(fingerprint="", recipe="", files=files, state="rejected"))

    def drop_lock(self) -> None:
        self.folder.delete([self._lock_file])

    def replaceable(self) -> list[str]:
        """Returns the lock holder's files, and any that a loader would mix with another run's."""
        holder = self.read_lock()
        return [*(holder.files + holder.extras if holder else ()), *self.loadable()]

    def loadable(self) -> list[str]:
        """Returns the files here that a loader may read, whoever wrote them."""
        if self.kind != "model":
            return []
        names = self.folder.files(recursive=True)
        # The artifacts may share this folder.
        return [name for name in names if affects_loading(name) and name != STATISTICS]

    def clear(self) -> None:
        self.folder.delete([self.marker, *self.replaceable()])
        self.drop_lock()
        self.folder.tidy()

    def _resume(self, lock: OutputLock, holder: OutputLock) -> None:
        """Brings this run's own lock up to date, after an interruption or an upgrade."""
        fields: dict[str, Any] = {"format_version": lock.format_version, "alias": lock.alias}
        if holder.state == "rejected":
            fields["state"] = "pending"
        # A run of format version 1 had other rules for its files.
        others = [name for name in holder.files if name not in lock.files]
        if self.is_complete:
            extras = [name for name in others if not affects_loading(name)]
            files = [name for name in holder.files if name not in extras]
            fields |= {"files": files, "extras": holder.extras + extras}
        else:
            fields |= {"files": lock.files, "state": "pending"}
            if others:
                self.folder.delete(holder.files)
                fields["hashes"] = {}
        self.update_lock(lock, **fields)

    @property
    def _has_damaged_lock(self) -> bool:
        return self._lock_file in self.folder.files() and self.read_lock() is None

    @property
    def _lock_file(self) -> str:
        return lock_file(self.kind)

    def _taken_error(self, content: str) -> StageError:
        return StageError(
            Cause.OUTPUT_TAKEN, f"{self.folder.uri} holds {content}. {OVERWRITE_ADVICE}"
        )


def _encoded(lock: OutputLock) -> bytes:
    return lock.model_dump_json(exclude_none=True).encode()
