"""The states of an attempt at a stage: it has a desired state, or it has stopped."""

from dataclasses import dataclass
from enum import Enum, auto

from quantcal_api.stages import Phase
from quantcal_api.status import Reason
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.decide.diagnosis import Diagnosis
from quantcal_operator.observed.state import Deletable


@dataclass(frozen=True)
class DesiredState:
    """The phase that a job should be in, and the resources to create or delete for it."""

    phase: Phase
    diagnosis: Diagnosis
    running: bool = False
    """Whether the pods of the stage's batch Job have started."""
    create: tuple[Manifest, ...] = ()
    delete: tuple[Deletable, ...] = ()


class RetryClass(Enum):
    INTERRUPTION = auto()
    """The stage is retried, and the attempt does not count against backoffLimit."""
    UNCLEAR = auto()
    """The attempt counts as an interruption, unless several in a row have stored no work."""
    FAULT = auto()
    """The stage is retried after a backoff, up to backoffLimit times."""
    FINAL = auto()
    """The job fails, because a retry would end in the same way."""


@dataclass(frozen=True)
class Stopped:
    """An attempt that ended before its stage had finished."""

    diagnosis: Diagnosis
    retry_class: RetryClass
    rejected: bool = False
    """Whether the checkpoint failed verification, which leaves a report."""


AttemptState = DesiredState | Stopped


def interrupted(message: str, retry_class: RetryClass = RetryClass.INTERRUPTION) -> Stopped:
    return Stopped(Diagnosis(Reason.INTERRUPTED, message), retry_class)
