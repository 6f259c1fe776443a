"""What the operator reports about a CalibrationJob. The docstrings become CRD descriptions."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Accuracy, PlanSummary
from quantcal_api.progress import Progress
from quantcal_api.stages import Phase, Stage


class Reason(StrEnum):
    """The operator's own reasons. A stage that fails gives an `outcome.Cause` instead."""

    # All is well.
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"

    # The job is held up.
    UNSCHEDULABLE = "Unschedulable"
    CONTAINER_NOT_STARTING = "ContainerNotStarting"
    CREATION_REFUSED = "CreationRefused"
    KUBERAY_MISSING = "KubeRayMissing"
    RETRYING = "Retrying"
    INTERRUPTED = "Interrupted"

    # The job has failed, and no stage gave a cause.
    FORBIDDEN = "Forbidden"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    PROVISIONING_TIMED_OUT = "ProvisioningTimedOut"
    POD_FAILED = "PodFailed"


class Condition(ApiModel):
    type: Literal["Ready", "Reconciling", "Stalled"]
    """A job is Ready once it has succeeded, Reconciling while it runs, and Stalled once it has
    failed."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The reason for the job's state, in one word."""
    message: str
    """The reason for the job's state, in a sentence."""
    observed_generation: int
    """The generation of the spec that the condition describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class JobFailure(ApiModel):
    cause: str
    """The cause of the failure, in one word."""
    message: str
    """The message says what was wrong, and what to do."""
    limit: int | None = None
    """The value of the limit that was reached, if one was. Raising it revives the job."""
    pod_settings: str | None = None
    """A hash of the stage's pod settings, if they may be the cause. Editing them revives the
    job."""


class StageStatus(ApiModel):
    name: Stage
    """The stage's name."""
    attempts: int = 0
    """The number of times that the stage was started."""
    faults: int = 0
    """The number of attempts that count against backoffLimit."""
    last_fault: str | None = None
    """The cause and the message of the latest fault."""
    fruitless_attempts: int = 0
    """The number of attempts in a row that lost their Ray workers before storing any work."""
    start_time: datetime
    """When the stage's first attempt started."""
    completion_time: datetime | None = None
    """When the stage finished. It is not run again, even if its Job is deleted."""


class Attempt(ApiModel):
    samples_before: int = 0
    """The number of samples that `progress` showed as done when the attempt started."""
    provisioning_since: datetime | None = None
    """When the attempt began to wait for its pods outside any queue. provisioningDeadlineSeconds
    counts from here."""


class Retry(ApiModel):
    reason: str
    """The reason that the last attempt ended, in one word."""
    message: str
    """The reason that the last attempt ended, in a sentence."""
    time: datetime
    """When the next attempt may start."""


class JobProgress(Progress):
    summary: str
    """The samples done and their total, as kubectl get shows them."""
    update_time: datetime
    """When the progress last changed."""


class Outputs(ApiModel):
    calibration: str | None = None
    """The URI of the calibration artifacts, once they are published."""
    model: str | None = None
    """The URI of the checkpoint, once it is published."""
    report: str | None = None
    """The URI of the report's page, which a rejected checkpoint has too."""


class Status(ApiModel):
    # Helm and Flux take an object with no status as finished. -1 marks a job as not yet seen.
    observed_generation: int = -1
    """The generation of the spec that the operator last acted on."""
    phase: Phase = Phase.PENDING
    """The job's phase."""
    conditions: list[Condition] = Field(default_factory=list)
    """The phase and its reason, as kubectl wait, Helm and Flux read them."""
    gpus: int = 0
    """The number of GPUs that the job's pods hold now."""
    progress: JobProgress | None = None
    """The progress of calibration."""
    stages: list[StageStatus] = Field(default_factory=list)
    """The stages that have started, in order. Each round of a search has its own entries."""
    search_round: int | None = None
    """The number of the search's checkpoint that is being written or measured, from 1 to 3."""
    attempt: Attempt | None = None
    """The running attempt, which belongs to the last entry of `stages`."""
    retry: Retry | None = None
    """The reason for the next attempt, and its time. It is set only between attempts."""
    start_time: datetime | None = None
    """When the job started or was last resumed. activeDeadlineSeconds counts from here."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    plan: PlanSummary | None = None
    """A summary of the plan that `prepare` made."""
    worker_image: str | None = None
    """The default image when the plan was made. The job keeps it through an upgrade."""
    outputs: Outputs | None = None
    """The results that have been written."""
    accuracy: Accuracy | None = None
    """How close the checkpoint is to its source, whether or not it passed."""
    rounded_kl: float | None = None
    """The value of accuracy.kl to three significant digits, as kubectl get shows it."""
    failure: JobFailure | None = None
    """The reason that the job failed."""

    @property
    def completed_stages(self) -> list[Stage]:
        """A stage that starts again undoes its earlier entry, and those that followed that."""
        standing: list[StageStatus] = []
        for stage in self.stages:
            names = [each.name for each in standing]
            standing[names.index(stage.name) if stage.name in names else len(names) :] = [stage]
        return [stage.name for stage in standing if stage.completion_time]

    @property
    def ready(self) -> Condition | None:
        return next((each for each in self.conditions if each.type == "Ready"), None)
