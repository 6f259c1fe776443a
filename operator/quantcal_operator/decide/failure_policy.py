"""Decides when a job has failed, and which edit of its spec revives it."""

from datetime import datetime, timedelta
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.status import JobFailure, Reason, Status
from quantcal_operator.decide.attempt_state import DesiredState, RetryClass, Stopped
from quantcal_operator.decide.attempts import update_stage

# Other nodes, credentials or another image may mend these. Bad input stays bad.
_DEPENDS_ON_POD_SETTINGS: Final = (
    Cause.OUT_OF_GPU_MEMORY,
    Cause.CUDA_UNAVAILABLE,
    Cause.STORAGE_DENIED,
    Reason.POD_FAILED,
)


def failure_after(
    stopped: Stopped, status: Status, spec: Spec, settings_hash: str
) -> JobFailure | None:
    """Returns the job's failure, unless the stage may be retried.

    `status` must already count the attempt, and `settings_hash` is the one that it ran with.
    """
    failure = JobFailure(cause=stopped.diagnosis.reason, message=stopped.diagnosis.message)
    if stopped.retry_class is RetryClass.FINAL:
        # A newer worker's cause may be of either kind, and one more attempt does no harm.
        unknown = failure.cause not in tuple(Cause) and not stopped.rejected
        mendable = unknown or failure.cause in _DEPENDS_ON_POD_SETTINGS
        return failure.replace(pod_settings=settings_hash if mendable else None)
    if stopped.retry_class is RetryClass.FAULT and status.stages[-1].faults > spec.backoff_limit:
        return failure.replace(limit=spec.backoff_limit, pod_settings=settings_hash)
    return None


def deadlines(status: Status, spec: Spec) -> dict[Reason, datetime]:
    starts = {
        Reason.DEADLINE_EXCEEDED: status.start_time,
        Reason.PROVISIONING_TIMED_OUT: status.attempt and status.attempt.provisioning_since,
    }
    return {
        reason: start + timedelta(seconds=seconds)
        for reason, start in starts.items()
        if start and (seconds := _limit(spec, reason)[1])
    }


def overdue(
    desired: DesiredState, status: Status, spec: Spec, settings_hash: str, now: datetime
) -> JobFailure | None:
    for reason, time in deadlines(status, spec).items():
        if time <= now:
            name, seconds = _limit(spec, reason)
            message = (
                f"{name} ({seconds}) ran out in phase {desired.phase}. {desired.diagnosis.message}"
            )
            return JobFailure(
                cause=reason, message=message, limit=seconds, pod_settings=settings_hash
            )
    return None


def revived(status: Status, spec: Spec, settings_hash: str, forbidden: bool) -> Status:
    """Clears the failure if what caused it has been edited. The deadline then starts anew."""
    if (failure := status.failure) is None:
        return status
    resumed = status.replace(failure=None, start_time=None)
    if failure.cause == Reason.FORBIDDEN:
        return status if forbidden else resumed
    if failure.pod_settings not in (None, settings_hash):
        return update_stage(resumed, faults=0) if status.stages else resumed
    _, limit = _limit(spec, failure.cause)
    raised = failure.limit is not None and (limit is None or limit > failure.limit)
    return resumed if raised else status


def _limit(spec: Spec, cause: str) -> tuple[str, int | None]:
    match cause:
        case Reason.DEADLINE_EXCEEDED:
            return "activeDeadlineSeconds", spec.active_deadline_seconds
        case Reason.PROVISIONING_TIMED_OUT:
            return "provisioningDeadlineSeconds", spec.provisioning_deadline_seconds
    return "backoffLimit", spec.backoff_limit
