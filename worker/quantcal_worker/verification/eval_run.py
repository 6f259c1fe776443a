"""Describes one start of the source or the checkpoint in vLLM, in a form that Ray can send."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.engine import arguments
from quantcal_worker.engine.arguments import Arguments, EngineConfig
from quantcal_worker.engine.cuda_toolkit import check_toolkit
from quantcal_worker.engine.devices import require_driver
from quantcal_worker.model.arriving import ArrivingModel
from quantcal_worker.model.config import CONFIG
from quantcal_worker.plan.types import Baseline, VerificationPlan
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.verification.local_copy import copy_checkpoint
from quantcal_worker.verification.result_cache import ResultCache
from quantcal_worker.verification.stored_scales import ScalesBySite
from quantcal_worker.workspace.context import JobContext


@dataclass(frozen=True)
class EngineMode:
    """A way to start vLLM. Each mode that a job uses loads each model at most once."""

    label: str
    """The first word of the progress line."""
    arguments: Callable[[EngineConfig, "EvalRun"], Arguments]
    has_probes: bool
    """Whether the engine runs the draft model, and expert kernels that a probe can reach into."""


def _one_row_a_pass(config: EngineConfig, run: "EvalRun") -> Arguments:
    return arguments.to_predict(config, run.planned.baseline)


PREDICTING: Final = EngineMode("Loading", _one_row_a_pass, has_probes=True)


@dataclass(frozen=True)
class EvalRun:
    job: JobContext
    scales: ScalesBySite
    """The input and KV scales in the checkpoint's files."""
    hashes: dict[str, str]
    """The SHA-256 of each of the checkpoint's files."""
    copy_key: str
    """The name of the engine's copy of the checkpoint. It changes whenever a stored file does."""
    subject: Literal["source", "checkpoint"] = "checkpoint"
    emulated: str | None = None
    """Why the checkpoint is dequantized and run as an unquantized model, if it is."""
    mode: EngineMode = PREDICTING

    @property
    def planned(self) -> VerificationPlan:
        assert self.job.plan.verification
        return self.job.plan.verification

    @property
    def cache(self) -> ResultCache:
        return ResultCache.open(self.job, self.hashes)

    @property
    def is_quantized(self) -> bool:
        return self.subject == "checkpoint" and not self.emulated

    @property
    def tensor_parallel(self) -> int:
        return (self.planned if self.is_quantized else self.planned.baseline).tensor_parallel

    def check_node(self) -> None:
        """Refuses a machine whose driver or compilers could not run the model."""
        if self.planned.baseline.device == "cuda":
            require_driver()
            check_toolkit(self.job.layout.source.config)

    def fetch(self) -> AbstractContextManager[ArrivingModel]:
        """Begins to fetch the model onto this node, after checking that the node can run it."""
        self.check_node()
        if self.subject == "source":
            return self.job.open_source().arriving(weights=True)
        layout = self.job.layout
        documents: dict[str, Any] = {CONFIG: layout.config}
        if self.emulated:
            # With no quantization_config, vLLM would look for one in a format's own files.
            documents |= dict.fromkeys(layout.documents)
            documents[CONFIG] = layout.source.config.unquantized().document
            documents[arguments.QUANTIZATION_PLAN_FILE] = layout.plan.model_dump(mode="json")
        folder = ModelFolder.open(self.job).folder
        return copy_checkpoint(folder, self.copy_key, self.hashes, documents)

    def engine_arguments(self, folder: Path, *, spans_bundles: bool) -> Arguments:
        baseline = self.planned.baseline
        config = EngineConfig(
            self.job.spec,
            folder,
            baseline.device,
            checkpoint_dtype(baseline, self.job.layout) if self.is_quantized else baseline.dtype,
            self.tensor_parallel,
            spans_bundles,
            baseline.draft and self.mode.has_probes,
            self._overrides(),
        )
        return self.mode.arguments(config, self)

    def _overrides(self) -> Arguments:
        baseline, layout = self.planned.baseline, self.job.layout
        if self.is_quantized:
            needed = layout.format.engine_arguments(layout.plan)
            return baseline.args | needed | self.planned.args | _loader(arguments.TRACKING_FORMAT)
        overrides = baseline.args
        if self.mode.has_probes:
            overrides = arguments.OBSERVABLE_EXPERTS[baseline.device] | overrides
        return overrides | _loader(arguments.DEQUANTIZING_FORMAT) if self.emulated else overrides


def checkpoint_dtype(baseline: Baseline, layout: Layout) -> str:
    """Returns the source's dtype, unless that is float32 and the loader or a GPU needs 16 bits."""
    takes_float32 = baseline.device == "cpu" and layout.format.LOADS_IN_FLOAT32
    if baseline.dtype == "float32" and not takes_float32:
        return str(layout.weights.model_dtype).removeprefix("torch.")
    return baseline.dtype


def _loader(name: str) -> Arguments:
    """Selects one of our loaders, in place of any that the job chose for its source."""
    return {"load_format": name, "model_loader_extra_config": {}}
