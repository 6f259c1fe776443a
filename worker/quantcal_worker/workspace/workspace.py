"""Opens the directories of a job's output, and takes a run through them.

`prepare` acquires the locks, and later stages load its plan. A run ends with `reject`, or with
`switch` and then `close`.
"""

from typing import Final

from quantcal_api import locations
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import CARD
from quantcal_worker.model.origin import FolderOrigin
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import OutputKind, Plan, RunId, Unit, request_digest
from quantcal_worker.statistics.ranges import folder_digest
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.cleanup import WorkReferences
from quantcal_worker.workspace.output_dir import (
    OVERWRITE_ADVICE,
    OutputDir,
    OutputLock,
    is_same_run,
)
from quantcal_worker.workspace.overlap import check_apart
from quantcal_worker.workspace.switch import REPORTS, OutputDirs, OutputSwitch
from quantcal_worker.workspace.work import WorkDir

_STAGED_INSIDE: Final = ".quantcal-next"
"""An output with a URI of its own is staged inside itself, as work/ may be in another store."""


class Workspace:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        output, storage = spec.output, spec.storage
        self.root = Folder.open(output.uri, storage)
        self._work = Folder.open(locations.work_uri(output), storage)
        self._staging = Folder.open(locations.staging_uri(output), storage)
        self.dirs: dict[OutputKind, OutputDirs] = {
            "calibration": self._open_dirs("calibration", output.calibration_uri),
            "model": self._open_dirs("model", output.model_uri),
        }
        self._switch = OutputSwitch(self.dirs, self.root, self._staging)
        self._references = WorkReferences(self._work, self.root)
        earlier = spec.calibration.from_
        self.reused = Folder.open(earlier, storage) if earlier else None
        """The folder that calibration.from names."""

    @property
    def outputs(self) -> list[OutputKind]:
        """The kinds of output that this job writes."""
        kinds: list[OutputKind] = ["calibration"] if self._spec.calibrates else []
        if self._spec.quantization:
            kinds.append("model")
        return kinds

    @property
    def source_hashes(self) -> Folder:
        """The folder that keeps the hashes of the model's files, since a pod's cache is lost."""
        return self._work / "sources"

    def work(self, fingerprint: str) -> WorkDir:
        return WorkDir(self._work / fingerprint)

    def run_id(self, plan: Plan, kind: OutputKind) -> RunId:
        recipe = plan.recipe if kind == "model" else digest(self._spec.calibration)
        return RunId(fingerprint=plan.fingerprint, recipe=recipe)

    def new_lock(self, plan: Plan, kind: OutputKind, files: list[str]) -> OutputLock:
        """A README that no job wrote is somebody's own, so the job writes no card over it."""
        live = self.dirs[kind].live
        if CARD in files and CARD in live.folder.files() and CARD not in live.replaceable():
            files = [name for name in files if name != CARD]
        return OutputLock(
            **dict(self.run_id(plan, kind)), alias=plan.alias, files=files, state="pending"
        )

    def output_dir(self, plan: Plan, kind: OutputKind) -> OutputDir:
        return self.dirs[kind].for_run(self.run_id(plan, kind))

    def staged_outputs(self, plan: Plan) -> list[OutputKind]:
        """Returns the outputs in which this job's results have yet to replace another's."""
        return [k for k in self.outputs if self.output_dir(plan, k) is self.dirs[k].staging]

    def report_folder(self, plan: Plan) -> Folder:
        return self._staging if self.staged_outputs(plan) else self.root

    def check_folders(self, source: SourceModel) -> None:
        """Refuses an output that overlaps the job's inputs, or that cannot be written."""
        written = [*(self.dirs[kind].live.folder for kind in self.outputs), self._work]
        guarded = [self.dirs["model"].live.folder, *written]
        if isinstance(source.origin, FolderOrigin):
            check_apart(source.origin.folder, "the source model", guarded)
        if self.reused:
            check_apart(self.reused, "calibration.from, which is only read", guarded)
        for folder in (self.root, *written):
            folder.check_writable()

    def check_available(self, locks: dict[OutputKind, OutputLock]) -> None:
        """Refuses an output that holds another job's results, or somebody's own files."""
        for kind, lock in locks.items():
            self.dirs[kind].live.check_available(lock)
        # A job's own report comes with a directory that it has locked.
        found = [name for name in REPORTS if name in self.root.files()]
        if found and not any(pair.locks for pair in self.dirs.values()):
            raise StageError(
                Cause.OUTPUT_TAKEN,
                f"{self.root.uri} holds a {min(found)} that is not this job's. {OVERWRITE_ADVICE}",
            )

    def acquire(self, plan: Plan, locks: dict[OutputKind, OutputLock]) -> None:
        """Locks the directories. Finished results stay, and unfinished or rejected ones go."""
        folders = {kind: self.output_dir(plan, kind) for kind in locks}
        if not all(is_same_run(lock, folders[kind].read_lock()) for kind, lock in locks.items()):
            self.report_folder(plan).delete(REPORTS)  # They describe another run's results.
        for kind, lock in locks.items():
            self.dirs[kind].acquire(lock, overwrite=self._spec.output.overwrite)
        self._references.add((each.folder for each in folders.values()), plan.fingerprint)
        # A rejected run's artifacts may no longer be replaced freely, once a job reuses them.
        artifacts = self.dirs["calibration"].live
        if (
            self.reused
            and self.reused.is_within(artifacts.folder)
            and (used := artifacts.read_lock())
        ):
            artifacts.update_lock(used, state="kept")
        # The same spec may have been planned before, with other data or another model.
        for fingerprint in set(self._fingerprints()) - {plan.fingerprint}:
            for request in self._requests():
                self.work(fingerprint).delete_plan(request)

    def reject(self, plan: Plan) -> None:
        """Lets any job replace what this one has written, unless a job has succeeded with it."""
        model = self.output_dir(plan, "model")
        if model is self.dirs["model"].live and model.is_complete:
            return
        for kind in self.outputs:
            run_id, output_dir = self.run_id(plan, kind), self.output_dir(plan, kind)
            if output_dir.require_lock(run_id).state == "pending":
                output_dir.update_lock(run_id, state="rejected")
            if not self._spec.output.keep_work:
                self._references.remove([output_dir.folder])

    def switch(self, plan: Plan) -> None:
        """Makes this job's staged results live, if it has any."""
        owners = {kind: self.run_id(plan, kind) for kind in self.staged_outputs(plan)}
        for kind, run_id in owners.items():
            self.dirs[kind].staging.require_lock(run_id)
        if owners:
            self._switch.switch(owners)
        if "model" in owners and self.dirs["calibration"].staging.read_lock():
            # These artifacts belong to an earlier replacement, whose place this job took.
            self.dirs["calibration"].staging.clear()

    def finish_switch(self) -> None:
        """Completes a switch that a killed run began, if there is one."""
        self._switch.finish()

    def close(self, plan: Plan) -> None:
        """Marks the job's live results as kept, and removes the work that led to them."""
        live = [self.dirs[kind].live for kind in self.outputs]
        for output_dir in live:
            output_dir.update_lock(self.run_id(plan, output_dir.kind), state="kept")
        self._switch.discard_switched()
        staging = (pair.staging for pair in self.dirs.values())
        self._references.remove(each.folder for each in staging if not each.read_lock())
        if self._spec.output.keep_work:
            self._references.add((each.folder for each in live), plan.fingerprint)
        else:
            self._references.remove(each.folder for each in live)
            self._references.delete_unreferenced_work()

    def is_merged(self, plan: Plan) -> bool:
        if not self._spec.calibrates:
            return True
        folder = self.output_dir(plan, "calibration")
        return (
            is_same_run(self.run_id(plan, "calibration"), folder.read_lock()) and folder.is_complete
        )

    def statistics(self, plan: Plan) -> Folder | None:
        """Returns the folder of the statistics to quantize from, if the job has any."""
        if not self.is_merged(plan):
            raise StageError(
                Cause.STAGE_OUT_OF_ORDER, "there are no artifacts: run `quantcal merge`"
            )
        if self.reused and folder_digest(self.reused) != plan.reused:
            raise StageError(
                Cause.INVALID_SPEC, f"{self.reused.uri} has changed since the job was planned"
            )
        return self.output_dir(plan, "calibration").folder if self._spec.calibrates else self.reused

    def uncalibrated(self, plan: Plan) -> list[Unit]:
        """Returns the units that must still run: none, once this run's artifacts exist."""
        return [] if self.is_merged(plan) else self.work(plan.fingerprint).unfinished(plan.units)

    def load_plan(self) -> Plan:
        """Finds the plan that `prepare` stored for this spec, by way of the output's locks."""
        for fingerprint in self._fingerprints():
            for request in self._requests():
                if plan := self.work(fingerprint).read_plan(request):
                    if self._spec.calibrates:
                        run_id = self.run_id(plan, "calibration")
                        self.output_dir(plan, "calibration").require_lock(run_id)
                    return plan
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER,
            f"{self._spec.output.uri} has no plan for this job: run `quantcal prepare` first. "
            "If it has run, another job has taken over the output since",
        )

    def _fingerprints(self) -> list[str]:
        return [lock.fingerprint for lock in self.dirs[self.outputs[0]].locks if lock.fingerprint]

    def _requests(self) -> list[str]:
        """Returns the digests under which this spec may have been planned.

        With --ray-address the device `auto` is planned as `cuda`, and not every stage takes that
        flag.
        """
        spec, devices = self._spec, [self._spec.engine.device]
        if spec.engine.device == "auto":
            devices.append("cuda")
        specs = (spec.replace(engine=spec.engine.replace(device=device)) for device in devices)
        return list(map(request_digest, specs))

    def _open_dirs(self, kind: OutputKind, own_uri: str | None) -> OutputDirs:
        live = Folder.open(own_uri, self._spec.storage) if own_uri else self.root / kind
        staging = live / _STAGED_INSIDE if own_uri else self._staging / kind
        return OutputDirs(OutputDir(live, kind), OutputDir(staging, kind))
