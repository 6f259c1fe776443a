"""Fills in the conditions and the figures of a job's status, and chooses its events."""

from datetime import datetime
from typing import Final, Literal, NamedTuple

from quantcal_api.progress import Progress
from quantcal_api.stages import Phase, Stage
from quantcal_api.status import Condition, JobProgress, Reason, Status
from quantcal_operator.decide.diagnosis import Diagnosis
from quantcal_operator.observed.state import Observed

PROGRESS_SECONDS: Final = 10
"""The least time between two writes of progress. Each write wakes GitOps tools."""

_NORMAL_REASONS: Final = (Reason.STARTING, Reason.RUNNING, Reason.SUSPENDED, Reason.SUCCEEDED)


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def with_conditions(
    status: Status, phase: Phase, diagnosis: Diagnosis, generation: int, now: datetime
) -> Status:
    """Returns the status in `phase`. If nothing has changed, the result equals `status`."""
    since = {(old.type, old.status): old.last_transition_time for old in status.conditions}
    conditions = [
        Condition(
            type=kind,
            status=holds,
            reason=diagnosis.reason,
            message=diagnosis.message,
            observed_generation=generation,
            last_transition_time=since.get((kind, holds), now),
        )
        for kind, holds in _conditions(phase)
    ]
    return status.replace(
        observed_generation=generation,
        phase=phase,
        conditions=conditions,
        completion_time=(status.completion_time or now) if phase.is_final else None,
    )


def with_figures(status: Status, observed: Observed) -> Status:
    """Returns the status with the GPUs, the accuracy and the progress that were observed."""
    status = status.replace(gpus=sum(pod.gpus for pod in observed.pods))
    if accuracy := observed.reported_accuracy:
        status = status.replace(accuracy=accuracy, rounded_kl=float(f"{accuracy.kl:.3g}"))
    if status.plan and status.plan.samples:
        return _with_progress(status, observed, status.plan.samples)
    return status


def _with_progress(status: Status, observed: Observed, total: int) -> Status:
    shown = status.progress
    if Stage.CALIBRATE in status.completed_stages:
        figures = Progress(samples_done=total)
    elif status.phase is Phase.CALIBRATING and (latest := observed.progress or shown):
        figures = latest
    else:
        figures = Progress(samples_done=shown.samples_done if shown else 0)
    progress = JobProgress(
        samples_done=figures.samples_done,
        tokens_per_second=figures.tokens_per_second,
        seconds_left=figures.seconds_left,
        summary=f"{figures.samples_done}/{total}",
        update_time=observed.now,
    )
    unchanged = shown and shown.replace(update_time=observed.now) == progress
    return status if unchanged else status.replace(progress=progress)


def event_for(old: Status, new: Status) -> Event | None:
    """Returns an event if the job has entered a new phase, or has met a new kind of trouble."""
    if new.ready is None:
        return None
    new_phase = new.phase is not old.phase
    if new.ready.reason in _NORMAL_REASONS:
        return Event("Normal", new.phase, new.ready.message) if new_phase else None
    if new_phase or old.ready is None or old.ready.reason != new.ready.reason:
        queued = new.ready.reason == Reason.QUEUED
        return Event("Normal" if queued else "Warning", new.ready.reason, new.ready.message)
    return None


def _conditions(
    phase: Phase,
) -> list[tuple[Literal["Ready", "Reconciling", "Stalled"], Literal["True", "False"]]]:
    """Follows kstatus, in which Reconciling and Stalled are present only while they are true."""
    match phase:
        case Phase.SUCCEEDED:
            return [("Ready", "True")]
        case Phase.FAILED:
            return [("Ready", "False"), ("Stalled", "True")]
        case Phase.SUSPENDED:
            return [("Ready", "False")]
        case _:
            return [("Ready", "False"), ("Reconciling", "True")]
