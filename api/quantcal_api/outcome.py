"""How a stage ends: its exit code, and the JSON that it leaves as its termination message."""

from enum import IntEnum, StrEnum
from typing import Final, Literal

from quantcal_api.base import ApiModel


class ExitCode(IntEnum):
    DONE = 0
    FAULT = 1
    """The stage failed in a way that a retry may mend."""
    FINAL = 2
    """The stage failed on bad input, or on something else that a retry cannot mend."""
    REJECTED = 3
    """The checkpoint failed verification."""
    NEXT_ROUND = 4
    """The search has chosen other schemes, so `quantize` and `verify` must run again."""


class Cause(StrEnum):
    """Why a stage failed. It becomes the reason of the job's conditions."""

    INVALID_SPEC = "InvalidSpec"
    INVALID_MODEL = "InvalidModel"
    INVALID_DATASET = "InvalidDataset"
    INVALID_PARALLELISM = "InvalidParallelism"
    OUTPUT_TAKEN = "OutputTaken"
    STAGE_OUT_OF_ORDER = "StageOutOfOrder"
    STORAGE_DENIED = "StorageDenied"
    OUT_OF_GPU_MEMORY = "OutOfGpuMemory"
    CUDA_UNAVAILABLE = "CudaUnavailable"
    NOT_FINITE = "NotFinite"
    COUNT_MISMATCH = "CountMismatch"
    STORAGE_FAULT = "StorageFault"
    WORKER_FAULT = "WorkerFault"
    OUT_OF_MEMORY = "OutOfMemory"
    TENSOR_MISSING = "TensorMissing"
    NOT_SERVABLE = "NotServable"
    SCALE_NOT_LOADED = "ScaleNotLoaded"
    WRONG_SCALE = "WrongScale"
    KL_TOO_HIGH = "KlTooHigh"
    PERPLEXITY_TOO_HIGH = "PerplexityTooHigh"
    RECOVERY_TOO_LOW = "RecoveryTooLow"
    DRAFT_COLLAPSED = "DraftCollapsed"
    NEXT_ROUND = "NextRound"

    @property
    def exit_code(self) -> ExitCode:
        if self is Cause.NEXT_ROUND:
            return ExitCode.NEXT_ROUND
        if self in _FAULTS:
            return ExitCode.FAULT
        return ExitCode.REJECTED if self in _REJECTIONS else ExitCode.FINAL


_FAULTS: Final = (Cause.STORAGE_FAULT, Cause.WORKER_FAULT, Cause.OUT_OF_MEMORY)
_REJECTIONS: Final = (
    *(Cause.TENSOR_MISSING, Cause.NOT_SERVABLE, Cause.SCALE_NOT_LOADED, Cause.WRONG_SCALE),
    *(Cause.KL_TOO_HIGH, Cause.PERPLEXITY_TOO_HIGH, Cause.RECOVERY_TOO_LOW, Cause.DRAFT_COLLAPSED),
)


class Failure(ApiModel):
    cause: Cause
    message: str


class PlanSummary(ApiModel):
    fingerprint: str
    """A hash of every input that changes the statistics."""
    samples: int
    """The number of rows to calibrate on."""
    tokens: int
    """The number of tokens to calibrate on."""
    skipped_rows: int = 0
    """The number of bad rows that dataset.skipBadRows skipped."""
    units: int
    """The number of units of work. Each is stored when it is done."""
    model_bytes: int
    """The size of the model's files."""
    calibrated: bool = False
    """Whether an earlier run stored the whole calibration, so that calibrating needs no GPU."""
    checkpoint_bytes: int | None = None
    """The size of the checkpoint's tensors, or the most that a search could make it."""
    search_tokens: int = 0
    """The number of tokens that the search has yet to run through the source."""
    search_round: int = 0
    """The round that an earlier run of the search has reached, if one has chosen schemes."""
    refines_on: Literal["cpu", "cuda"] | None = None
    """Where the checkpoint is refined, if any of that is left to do."""
    measured: bool = False
    """Whether an earlier run measured this checkpoint, so that verifying needs no GPU."""
    replaces: bool = False
    """Whether the output holds earlier results, which stay in place until this job succeeds."""


class Accuracy(ApiModel):
    kl: float
    """The mean KL divergence of the checkpoint's next token from the source's, in nats."""
    perplexity: float
    """The checkpoint's perplexity."""
    base_perplexity: float
    """The source model's perplexity."""
    top1_agreement: float
    """The fraction of positions at which both models predict the same token."""
    served: bool | None = None
    """Whether an engine served the checkpoint as it is stored. If not, it was emulated."""

    @property
    def perplexity_increase(self) -> float:
        return self.perplexity / self.base_perplexity - 1


class Outcome(ApiModel):
    failure: Failure | None = None
    plan: PlanSummary | None = None
    """The summary of the plan, which `prepare` reports."""
    accuracy: Accuracy | None = None
    """The accuracy that `verify` reports, whether or not the checkpoint passed."""
    progressed: bool | None = None
    """Whether a stage that failed on Ray had stored work that a retry will skip."""
