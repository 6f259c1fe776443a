"""Defines the error for stored work that is damaged."""

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError


class DamagedWorkError(StageError):
    """Stored work is damaged, and an earlier stage will make it again when it next runs."""


def missing_input(uri: str) -> DamagedWorkError:
    message = f"{uri} is missing or damaged: run `quantcal prepare`"
    return DamagedWorkError(Cause.STAGE_OUT_OF_ORDER, message)
