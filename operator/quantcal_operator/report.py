"""Tells the world where a job stands: as a phase with its conditions, and as events."""

from datetime import datetime
from typing import Final, Literal, NamedTuple

from quantcal_api.status import Condition, JobFailure, Phase, Reason, Status
from quantcal_operator.diagnosis import Why

_ALL_IS_WELL: Final = (Reason.STARTING, Reason.RUNNING, Reason.SUSPENDED, Reason.SUCCEEDED)


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def report(status: Status, phase: Phase, why: Why, generation: int, now: datetime) -> Status:
    """`status`, moved to `phase`. If nothing has changed, the result equals it."""
    since = {(old.type, old.status): old.last_transition_time for old in status.conditions}
    conditions = [
        Condition(
            type=kind,
            status=holds,
            reason=why.reason,
            message=why.message,
            observed_generation=generation,
            last_transition_time=since.get((kind, holds), now),
        )
        for kind, holds in _conditions(phase)
    ]
    failure = JobFailure(cause=why.reason, message=why.message) if phase is Phase.FAILED else None
    return status.model_copy(
        update={
            "observed_generation": generation,
            "phase": phase,
            "conditions": conditions,
            "start_time": None if phase is Phase.SUSPENDED else status.start_time or now,
            "completion_time": (status.completion_time or now) if phase.is_final else None,
            "failure": failure,
        }
    )


def event_for(old: Status, new: Status) -> Event | None:
    """One event for each new phase, and one for each new kind of trouble."""
    if new.ready is None:
        return None
    new_phase = new.phase is not old.phase
    if new.ready.reason in _ALL_IS_WELL:
        return Event("Normal", new.phase, new.ready.message) if new_phase else None
    if new_phase or old.ready is None or old.ready.reason != new.ready.reason:
        return Event("Warning", new.ready.reason, new.ready.message)
    return None


def _conditions(
    phase: Phase,
) -> list[tuple[Literal["Ready", "Reconciling", "Stalled"], Literal["True", "False"]]]:
    """As kstatus reads them. Reconciling and Stalled are present only while they hold."""
    match phase:
        case Phase.SUCCEEDED:
            return [("Ready", "True")]
        case Phase.FAILED:
            return [("Ready", "False"), ("Stalled", "True")]
        case Phase.SUSPENDED:
            return [("Ready", "False")]
        case _:
            return [("Ready", "False"), ("Reconciling", "True")]
