"""Checks that the statistics in `calibration.from` suit the job that reuses them."""

from dataclasses import dataclass, replace
from typing import Self

from quantcal_api.outcome import Cause
from quantcal_api.schemes import PRESETS, SchemeName
from quantcal_api.spec import Calibration, Spec
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError, and_more
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import CollectedStats, Plan
from quantcal_worker.planning.model_checks import check_source_type
from quantcal_worker.planning.refinement import is_wanted
from quantcal_worker.planning.rows import Rows, choose_rows
from quantcal_worker.planning.stats_match import find_mismatch
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.ranges import Ranges, folder_digest
from quantcal_worker.storage import Folder


@dataclass(frozen=True)
class Reuse:
    spec: Spec
    source: SourceModel
    folder: Folder
    digest: str
    ranges: Ranges

    @classmethod
    def open(cls, spec: Spec, source: SourceModel, folder: Folder) -> Self:
        """Reads the statistics, and refuses them if they are not this model's."""
        check_source_type(source.config, source.uri)
        # The digest comes first, so that a change at any later time is noticed.
        reuse = cls(spec, source, folder, folder_digest(folder), Ranges.load(folder))
        reuse._check_model()
        if spec.calibration.mtp == "enabled" and not reuse.ranges.has_draft:
            raise reuse._refusal("has no statistics of an MTP layer: remove calibration.mtp")
        reuse._warn()
        return reuse

    @property
    def collected(self) -> CollectedStats:
        stored = self.ranges.collected
        return replace(stored, mtp=stored.mtp and self.spec.calibration.mtp != "disabled")

    def check_weights(self, plan: Plan) -> None:
        """Compares the hashes of all the weights, of which the signature has only samples."""
        manifest = self.ranges.manifest
        if manifest and manifest.model_weights not in (None, plan.model_weights):
            raise self._refusal(
                f"holds the statistics of another model than {self.source.uri}: the weight files "
                "differ"
            )

    def choose_rows(self) -> Rows:
        """Chooses held-out rows that the earlier job did not calibrate on."""
        if manifest := self.ranges.manifest:
            return choose_rows(self.spec, self.source, manifest.samples, manifest.row_digests)
        return choose_rows(self.spec, self.source)

    def check_covers(self, plan: QuantizationPlan) -> None:
        """Refuses statistics that lack what the checkpoint needs."""
        needed_sites = plan.needed_sites
        schemes = list(dict.fromkeys(group.preset for group in plan.groups))
        if missing := [site for site in needed_sites if site not in self.ranges.amax]:
            raise self._refusal(
                f"has no range for {and_more(missing)}, which {' with '.join(schemes)} needs: "
                "calibrate again, or add the module to quantization.ignore"
            )
        if plan.techniques:
            self._check_channels(schemes, needed_sites)

    def _warn(self) -> None:
        spec, manifest = self.spec, self.ranges.manifest
        for note in self.ranges.notes:
            progress.warn(note)
        width = manifest.engine.get("tensorParallel", 1) if manifest else 1
        if spec.verifies and width > spec.parallelism.tensor_parallel:
            progress.warn(
                f"the source was calibrated at TP={width}. If it needs that many GPUs, set "
                "parallelism.tensorParallel, at which verification loads it"
            )
        if unused := _unused_settings(spec):
            progress.warn(f"calibration.from calibrates nothing, so it ignores {', '.join(unused)}")

    def _check_model(self) -> None:
        manifest = self.ranges.manifest
        if manifest and manifest.dummy_weights:
            raise self._refusal("was calibrated with engine.dummyWeights, so its scales are wrong")
        signature = manifest and manifest.model_signature
        if signature:
            problem = signature.difference(self.source.signature)
        else:
            problem = find_mismatch(self.ranges.amax, self.source)
        if problem:
            raise self._refusal(
                f"holds the statistics of another model than {self.source.uri}: {problem}"
            )
        if not signature:
            progress.warn(
                f"{self.folder.uri} does not say which model it is from. Its keys fit this one, "
                "but the weights cannot be checked"
            )

    def _check_channels(self, schemes: list[SchemeName], needed_sites: list[str]) -> None:
        channels = ChannelFile(self.folder) if self.ranges.manifest else ()
        if any(site in channels for site in self.ranges.amax):
            inputs = (site for site in needed_sites if not site.endswith("_cache"))
            if not (missing := [site for site in inputs if site not in channels]):
                return
            problem = f"has no channel statistics of {missing[0]}"
        else:
            problem = "has no channel statistics"
        if not (needy := [name for name in schemes if not PRESETS[name].has_fp8_weights]):
            return  # Floats lose little by being rounded to the nearest.
        raise self._refusal(
            f"{problem}, which {needy[0]} needs: calibrate with `calibration.collect: "
            "all`, or set quantization.smoothing, clipping and errorFeedback to false"
        )

    def _refusal(self, problem: str) -> StageError:
        return StageError(Cause.INVALID_SPEC, f"calibration.from: {self.folder.uri} {problem}")


def _unused_settings(spec: Spec) -> list[str]:
    default = Calibration()
    gives_held_out = spec.verifies and spec.verification.dataset.uri is None
    may_refine = spec.quantization and is_wanted(spec.quantization)
    given = {
        "dataset": spec.dataset and not (gives_held_out or may_refine or spec.searches),
        "calibration.collect": spec.calibration.collect != default.collect,
        "calibration.kvCache": spec.calibration.kv_cache != default.kv_cache,
    }
    return [name for name, is_given in given.items() if is_given]
