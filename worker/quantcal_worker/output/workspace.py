"""The folders of a job's output, and how a later stage finds what `prepare` left there."""

from contextlib import suppress

from pydantic import ValidationError

from quantcal_api import locations
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.digests import digest
from quantcal_worker.errors import StageError
from quantcal_worker.output.destination import OVERWRITE_ADVICE, Claim, Destination
from quantcal_worker.output.work import Work
from quantcal_worker.planning.plan import Plan, Unit, request_digest
from quantcal_worker.statistics import names
from quantcal_worker.statistics.ranges import folder_digest
from quantcal_worker.storage import Folder

REPORTS = (locations.REPORT_DATA, locations.REPORT_PAGE)


class Workspace:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        output, storage = spec.output, spec.storage
        self._work = Folder.open(locations.work_uri(output), storage)
        self.calibration = Destination(
            Folder.open(locations.calibration_uri(output), storage), "calibration"
        )
        self.model = Destination(Folder.open(locations.model_uri(output), storage), "model")
        self.root = Folder.open(output.uri, storage)
        earlier = spec.calibration.from_
        self.reused = Folder.open(earlier, storage) if earlier else None

    def work(self, fingerprint: str) -> Work:
        return Work(self._work / fingerprint)

    def check_outside(self, source: Folder, name: str) -> None:
        """Overwriting would delete the source, and any write would change its identity."""
        calibration = [] if self.reused else [self.calibration.folder]
        for folder in (*calibration, self.model.folder, self._work):
            if folder.is_within(source):
                raise StageError(
                    Cause.INVALID_SPEC,
                    f"{folder.uri} is inside {name}: choose another output",
                )

    def check_no_other_report(self) -> None:
        """A job's own comes with a folder that it has claimed."""
        found = [name for name in REPORTS if name in self.root.files()]
        if found and not (self.calibration.holder() or self.model.holder()):
            raise StageError(
                Cause.OUTPUT_TAKEN,
                f"{self.root.uri} holds a {found[0]} that is not this job's. {OVERWRITE_ADVICE}",
            )

    def calibration_claim(self, plan: Plan) -> Claim:
        recipe = digest(self._spec.calibration)
        return Claim(fingerprint=plan.fingerprint, recipe=recipe, files=list(names.ALL))

    def is_merged(self) -> bool:
        return bool(self.reused) or names.MANIFEST in self.calibration.folder.files()

    def statistics(self, plan: Plan) -> Folder:
        """The folder to quantize from."""
        if not self.is_merged():
            raise StageError(
                Cause.STAGE_OUT_OF_ORDER, "there are no artifacts: run `quantcal merge`"
            )
        if self.reused and folder_digest(self.reused) != plan.reused:
            raise StageError(
                Cause.INVALID_SPEC, f"{self.reused.uri} has changed since the job was planned"
            )
        return self.reused or self.calibration.folder

    def uncalibrated(self, plan: Plan) -> list[Unit]:
        """None are, once this run's artifacts exist, even if work/ has been deleted since."""
        if self.reused:
            return []
        if self.calibration_claim(plan).is_same_run(self.calibration.holder()) and self.is_merged():
            return []
        return self.work(plan.fingerprint).unfinished(plan.units)

    def load_plan(self) -> Plan:
        if holder := (self.model if self.reused else self.calibration).holder():
            # A plan that another version wrote may not be readable, and is made again.
            with suppress(FileNotFoundError, ValidationError):
                plan = self.work(holder.fingerprint).read_plan(request_digest(self._spec))
                if not self.reused:
                    self.calibration.check_held(self.calibration_claim(plan))
                return plan
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER,
            f"{self._spec.output.uri} has no plan for this job: run `quantcal prepare` first. "
            "If it has run, another job has taken over the output since",
        )
