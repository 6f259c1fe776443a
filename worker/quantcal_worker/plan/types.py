"""Defines the plan, which holds all that `prepare` decides so that later stages decide nothing.

Field names and defaults feed stored files and digests, so they must not change.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.outcome import PlanSummary
from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.model.hashes import Hashes
from quantcal_worker.model.signature import Signature

Device = Literal["cuda", "cpu"]


class RowDigests(ApiModel):
    """Lets a job with calibration.from recognize the rows behind the statistics."""

    length: int
    """The number of a row's first tokens that its digest covers."""
    digests: list[str]

    @classmethod
    def of(cls, rows: Iterable[Sample], length: int) -> Self:
        return cls(length=length, digests=sorted({row_digest(row, length) for row in rows}))


def row_digest(row: Sample, length: int) -> str:
    """Returns a short digest, since a false match costs the gate only one row."""
    return hashlib.sha256(row.key(length)).hexdigest()[:8]


class Unit(ApiModel):
    """Consecutive samples that one replica runs, and whose result is stored as one file."""

    index: int
    batches: list[list[int]]
    """The length of each sample, batch by batch."""
    histograms: bool
    """Whether the KV scale search covers these samples."""
    moments: bool = False
    """Whether the products of input channels are collected on these samples."""
    moment_start: int = 0
    moment_stride: int = 1
    """Those products are taken of the unit's tokens `[moment_start::moment_stride]`."""

    @property
    def lengths(self) -> list[int]:
        return [length for batch in self.batches for length in batch]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def moment_rows(self, per_token: int = 1) -> int:
        """Returns how many input rows the products cover, where each token gives `per_token`."""
        rows = self.tokens * per_token if self.moments else 0
        return len(range(self.moment_start, rows, self.moment_stride))


class ImageInputs(ApiModel):
    """What an engine needs to know of rows that have images."""

    most_in_a_row: int
    processor: str
    """A digest of the processor's settings, which decide the pixels that the tower sees."""


class EngineSettings(ApiModel):
    """Every setting of the engine that can change a statistic."""

    version: str
    device: Device
    dtype: str
    tensor_parallel: int
    expert_parallel: bool = False
    max_batched_tokens: int
    dummy_weights: bool
    observe_kv: bool
    observe_channels: bool = False
    mtp: bool = False
    args: dict[str, Any]
    images: ImageInputs | None = Field(default=None, exclude_if=lambda images: images is None)


@dataclass(frozen=True)
class CollectedStats:
    """What the statistics hold, or will hold, beside the ranges of the model's linear modules."""

    kv_granularity: Literal["none", "per-tensor", "per-head"]
    mtp: bool
    is_empty: bool = False
    """Whether the job has no statistics at all, and so not even those ranges."""


RowOrigin = Literal[
    "own", "unused", "unused+built-in", "built-in", "held-back", "calibration", "random"
]
"""Where the gate's rows come from: verification.dataset, rows that calibration does not use, the
packaged text, or rows held back from calibration. Only stored results have the last two values."""


class Baseline(ApiModel):
    """Everything that changes the source's predictions, which all its checkpoints share."""

    method: int
    """A version number, raised when the measuring changes, so that older results are not used."""
    version: str
    device: Device
    dtype: str
    tensor_parallel: int
    expert_parallel: bool = False
    draft: bool
    args: dict[str, Any]
    rows: RowOrigin
    lengths: list[int]
    tokens: str
    """A digest of the rows."""
    images: ImageInputs | None = Field(default=None, exclude_if=lambda images: images is None)
    longest_request: int = 0
    """The most tokens in one request of a task, with those that it may generate."""

    @property
    def longest(self) -> int:
        return max(*self.lengths, self.longest_request)


class PlannedTask(ApiModel):
    name: str
    limit: int | None
    questions: int
    digest: str
    """A digest of the requests, and of all that scores their answers."""
    chunks: list[int]
    """The most tokens that each stored file of requests runs."""

    def files(self, kind: Literal["requests", "answers"]) -> list[str]:
        return [f"task-{self.digest[:32]}-{kind}-{n}.json" for n in range(len(self.chunks))]


class VerificationPlan(ApiModel):
    baseline: Baseline
    tensor_parallel: int
    args: dict[str, Any]
    emulated: str | None
    """The reason why vLLM cannot serve the checkpoint, if it must be emulated instead."""
    shared_starts: list[int] = Field(default_factory=list)
    """For each row, how many of its first tokens are not judged."""
    tasks: list[PlannedTask] = Field(default_factory=list)
    notes: list[str]


class Refinement(ApiModel):
    method: int
    """A version number, raised when refining gives other values."""
    device: Device
    lengths: list[int]
    tokens: str
    """A digest of the rows."""
    segments: list[int]
    """The index of each segment's first shard."""


class SearchPlan(ApiModel):
    method: int
    """A version number, raised when the sensitivities are measured in another way."""
    modules: list[str]
    """What is measured: each fused module, and each layer's routed experts as one."""
    lengths: list[int]
    tokens: str
    """A digest of the rows."""
    most_bytes: int
    """The size of the largest checkpoint that the search could choose."""


class Option(ApiModel):
    """What one module adds to a checkpoint if it takes a scheme."""

    bytes: int
    kl: float
    """An estimate, which measured rounds correct."""


class Round(ApiModel):
    schemes: dict[str, str]
    """The modules that take a candidate, and not the job's own scheme."""
    bytes: int
    estimate: float
    """The sum of the modules' estimates."""
    kl: float | None = None
    """What the gate measured, once it has."""
    overshoot: float | None = None
    """The largest ratio of a measured loss to its limit."""
    passed: bool | None = None


class SearchRecord(ApiModel):
    """All that a search knows. It lives in the checkpoint's lock, and so changes with the files."""

    options: dict[str, dict[str, Option]]
    """By module and scheme. A module's first scheme is the one that it has without a search."""
    other_bytes: int
    """The size of the tensors that are in no measured module."""
    rounds: list[Round] = Field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        """Whether the gate has judged the last round. A verdict that asks for another adds one."""
        return self.rounds[-1].passed is not None


class SideFiles(ApiModel):
    copied: list[str] = Field(default_factory=list)
    """The source's files that are published beside the weights."""
    left_out: list[str] = Field(default_factory=list)
    """Every other file of the source, but for its config and the weights that are quantized."""


class RunId(ApiModel):
    """Identifies the run that a directory's files belong to."""

    fingerprint: str
    recipe: str


class Plan(ApiModel):
    format_version: Literal[1, 2] = 2
    fingerprint: str
    """A digest of all that decides the statistics: the model, the tokens and the engine."""
    recipe: str = ""
    """A digest of all that turns the statistics into the checkpoint, if there is one."""
    alias: RunId | None = None
    """The ID that the job would have under format version 2, if it resumes a version 1 output."""
    request: str
    """The digest of the spec that was planned. See `request_digest`."""
    commit: str | None
    """The commit that a Hub model's revision resolved to."""
    model_identity: str
    """A digest of the model's config, weights and remote code."""
    model_weights: str | None = None
    """A digest of the weight files' content alone."""
    model_signature: Signature | None = None
    source_files: Hashes = Field(default_factory=dict)
    side_files: SideFiles = SideFiles()
    model_bytes: int
    engine_settings: EngineSettings | None = Field(default=None, alias="engine")
    units: list[Unit] = Field(default_factory=list)
    tokens: str = ""
    """A digest of the samples."""
    row_digests: RowDigests | None = None
    skipped_rows: int = 0
    needed_sites: list[str]
    """The statistics that the checkpoint cannot do without."""
    coverage: CollectedStats
    reused: str | None = None
    """The digest of the statistics in `calibration.from`. Such a plan has no engine or units."""
    refinement: Refinement | None = None
    why_unrefined: str | None = None
    """Why `refine: auto` does not refine a scheme that would gain by it."""
    search: SearchPlan | None = None
    verification: VerificationPlan | None = None
    evaluates_source: bool = False
    """Whether calibration's replicas also measure the source for verification."""
    min_capability: int | None = None
    """The least compute capability of a GPU that can serve the checkpoint."""
    public_dataset: str | None = None
    """The dataset's repository, if the Hub shows it to everybody."""
    notes: list[str] = Field(default_factory=list)
    """The warnings of `prepare` that are not in the quantization plan."""

    @property
    def engine(self) -> EngineSettings:
        assert self.engine_settings, "only a plan with units has an engine"
        return self.engine_settings

    def fingerprint_for(self, identity: str) -> str:
        """Returns the fingerprint that this same work has on the model with that identity."""
        if not self.units:
            return digest(identity, self.reused)
        return digest(identity, self.tokens, self.engine, self.units)

    @property
    def summary(self) -> PlanSummary:
        return PlanSummary(
            fingerprint=self.fingerprint,
            samples=sum(len(unit.lengths) for unit in self.units),
            tokens=sum(unit.tokens for unit in self.units),
            skipped_rows=self.skipped_rows,
            units=len(self.units),
            model_bytes=self.model_bytes,
        )


def request_digest(spec: Spec) -> str:
    """Returns a digest that tells whether a stage was given the job that `prepare` planned."""
    split = spec.parallelism
    return digest(
        spec.model.replace(cache_claim=None),
        spec.dataset,
        [split.tensor_parallel, "experts"] if split.expert_parallel else split.tensor_parallel,
        spec.engine.replace(gpu_memory_utilization=1),
        spec.calibration,
        spec.quantization and spec.quantization.replace(parallelism=1),
        # The limits are applied afresh each time.
        spec.verification.replace(max_kl=None, max_perplexity_increase=0, allow_emulation=False),
        *spec.output.copy_files,
        *search_goal(spec),
    )


def search_goal(spec: Spec) -> tuple[object, ...]:
    """Returns the limits that a search aims at, which thereby become part of the recipe."""
    search = spec.quantization and spec.quantization.search
    gated = [task for task in spec.verification.tasks if task.min_recovery is not None]
    return (*spec.limits, *gated) if search and not search.max_size else ()


OutputKind = Literal["calibration", "model"]


def lock_file(kind: OutputKind) -> str:
    return f".quantcal-{kind}.json"
