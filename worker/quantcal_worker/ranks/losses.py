"""Reads what Ray raises for a rank: whose fault it was, and whether a retry can help."""

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from quantcal_api.outcome import Cause, ExitCode
from quantcal_worker.engine.failures import KILLED_FOR_MEMORY
from quantcal_worker.errors import StageError
from quantcal_worker.masking import one_line
from quantcal_worker.ranks.dispatch import Loss


def read_failure(error: RayError, *, starting: bool, ran_before: bool) -> Loss | StageError:
    """An error is one that must end the stage."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, StageError) and cause.cause.exit_code is not ExitCode.FAULT:
        # These settings did fit, so what fills the GPU is left over from the lost rank.
        left_over = cause.cause is Cause.OUT_OF_GPU_MEMORY and starting and ran_before
        if not left_over:
            return cause
    killed = isinstance(cause, OutOfMemoryError) or KILLED_FOR_MEMORY in str(cause)
    its_own = not isinstance(cause, RayError) or getattr(cause, "actor_init_failed", False)
    return Loss(
        one_line(cause, 600), cannot_start=starting and its_own and not killed, out_of_memory=killed
    )
