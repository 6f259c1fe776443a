"""Defines the fields of a job's report. As JSON, `Report` is report.json."""

from typing import Literal

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Accuracy, Failure
from quantcal_api.spec import Search
from quantcal_worker.metrics.speed import ServingFigures
from quantcal_worker.plan.types import RowOrigin
from quantcal_worker.report.calibration import CalibrationFigures
from quantcal_worker.report.search import SearchFigures
from quantcal_worker.tasks.scores import Score
from quantcal_worker.verification.evaluations.block_errors import BlockError
from quantcal_worker.verification.evaluations.held_out import DraftAcceptance


class StageUsage(ApiModel):
    stage: str
    seconds: float
    """The sum over all of the stage's attempts and pods."""
    gpu_seconds: float
    idle_gpu_seconds: float | None = None
    """The part of those in which a GPU ran no row and rounded no weight, if that is known."""


class Checkpoint(ApiModel):
    uri: str
    scheme: str
    format: str
    bytes: int
    bits_per_weight: float | None = None
    """The mean over all linear weights that a scheme could take, with their scales."""
    schemes: dict[str, str] = Field(default_factory=dict)
    """Each module's scheme, if they differ. A layer's routed experts are one module."""
    published: bool
    """Whether the checkpoint has its config.json."""
    tensor_parallel: dict[int, str | None]
    """For each size that suits the source, why it cannot serve the checkpoint, or None."""
    expert_parallel: bool = False
    """Whether those sizes, and every measurement, are with expert parallelism."""
    left_out: list[str] = Field(default_factory=list)
    """The source's files that no loader needs, and that output.copyFiles does not name."""


class Methodology(ApiModel):
    """How the figures were measured, and what they were held to."""

    rows: RowOrigin
    samples: int
    tokens: int
    top_k: int
    """The KL is exact over this many of the source's likeliest tokens, and all others as one."""
    sampled: int
    """The KL among the other tokens is estimated from this many of them, at each position."""
    device: str
    source_tensor_parallel: int
    tensor_parallel: int
    emulated: str | None
    """Why vLLM could not load the checkpoint as it is, if it was emulated."""
    input_rounding: str | None = None
    """What rounded NVFP4 or MX inputs, which only Blackwell's kernels do unasked."""
    fp8_cache: bool
    scales_read: int
    """The number of input and KV scales that were read back from the engine."""
    max_kl: float | None
    max_perplexity_increase: float


class Advice(ApiModel):
    search: Search | None = None
    """The quantization.search with which a checkpoint that is over its limits may pass."""
    ignore: list[str] = Field(default_factory=list)
    ignored_share: float = 0
    """Only stored reports of version 0.1.0 have this, and `ignore`."""
    serve: str | None = None
    """A shell command, quoted already. It may have several lines."""


class Report(ApiModel):
    format_version: Literal[1] = 1
    passed: bool | None = None
    """The verdict, or None if there is no checkpoint, or verification is off."""
    kl: float | None = None
    perplexity: float | None = None
    base_perplexity: float | None = None
    top1_agreement: float | None = None
    served: bool | None = None
    """Whether vLLM served the checkpoint as it is stored. If not, it was emulated."""
    failures: list[Failure] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    """What a reader should know before trusting the figures."""
    model: str
    source_bytes: int
    fingerprint: str
    versions: dict[str, str]
    checkpoint: Checkpoint | None = None
    method: Methodology | None = None
    draft: Accuracy | None = None
    """The accuracy of the MTP layer."""
    draft_acceptance: DraftAcceptance | None = None
    tasks: list[Score] = Field(default_factory=list)
    search: SearchFigures | None = None
    serving: ServingFigures | None = None
    stages: list[StageUsage]
    advice: Advice = Advice()
    losses: list[BlockError] = Field(default_factory=list)
    """Each block's share of the error, in the model's order."""
    calibration: CalibrationFigures | None
    """None for a job that needed no statistics."""

    @property
    def accuracy(self) -> Accuracy | None:
        figures = self.model_dump(include=set(Accuracy.model_fields))
        return None if self.kl is None else Accuracy.model_validate(figures)
