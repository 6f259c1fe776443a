"""What the operator reports about a CalibrationJob. The docstrings become CRD descriptions."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.outcome import PlanSummary


class Stage(StrEnum):
    """The worker's commands, in the order in which they run."""

    PREPARE = "prepare"
    CALIBRATE = "calibrate"
    MERGE = "merge"
    QUANTIZE = "quantize"


class Phase(StrEnum):
    PENDING = "Pending"
    PREPARING = "Preparing"
    PROVISIONING = "Provisioning"
    CALIBRATING = "Calibrating"
    MERGING = "Merging"
    QUANTIZING = "Quantizing"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"

    @property
    def is_final(self) -> bool:
        return self in (Phase.SUCCEEDED, Phase.FAILED)


class Reason(StrEnum):
    """The operator's own reasons. A stage that fails gives an `outcome.Cause` instead."""

    # All is well.
    STARTING = "Starting"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"

    # Held up.
    UNSCHEDULABLE = "Unschedulable"
    CONTAINER_NOT_STARTING = "ContainerNotStarting"
    CREATION_REFUSED = "CreationRefused"
    KUBERAY_MISSING = "KubeRayMissing"
    RETRYING = "Retrying"

    # Failed, with no word from the stage.
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    OUT_OF_MEMORY = "OutOfMemory"
    POD_FAILED = "PodFailed"


class Condition(ApiModel):
    type: Literal["Ready", "Reconciling", "Stalled"]
    """Ready once the job has succeeded, Reconciling while it runs, Stalled once it has failed."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str
    """Why, in a sentence."""
    observed_generation: int
    """The generation of the spec that this describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class JobFailure(ApiModel):
    cause: str
    """Why, in one word."""
    message: str
    """What was wrong, and what to do."""


class Outputs(ApiModel):
    calibration: str
    """The URI of the calibration artifacts."""
    model: str | None = None
    """The URI of the checkpoint."""


class Status(ApiModel):
    # Helm and Flux take an object with no status as finished. -1 says that it is not yet seen.
    observed_generation: int = -1
    """The generation of the spec that the operator last acted on."""
    phase: Phase = Phase.PENDING
    """Where the job stands."""
    conditions: list[Condition] = Field(default_factory=list)
    """The phase and its reason, as kubectl wait, Helm and Flux read them."""
    completed_stages: list[Stage] = Field(default_factory=list)
    """Stages that have finished. They are not run again, even if their Jobs are deleted."""
    start_time: datetime | None = None
    """When the job started or was last resumed. activeDeadlineSeconds counts from here."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    plan: PlanSummary | None = None
    """The work that `prepare` found."""
    outputs: Outputs | None = None
    """Results that have been written."""
    failure: JobFailure | None = None
    """Why the job failed."""

    @property
    def ready(self) -> Condition | None:
        return next((each for each in self.conditions if each.type == "Ready"), None)
