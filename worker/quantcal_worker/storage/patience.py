"""For how long a request to an object store is repeated."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING

from quantcal_api.locations import RETRY_SECONDS_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError

if TYPE_CHECKING:
    from obstore.store import RetryConfig

SIGNATURE_SECONDS = 240
"""obstore repeats a request without signing it again, and advises less than five minutes."""
_LONGEST_BACKOFF = timedelta(seconds=5)
"""So that work goes on soon after the store is back."""


def retry_seconds() -> int | None:
    if not (text := os.environ.get(RETRY_SECONDS_VARIABLE)):
        return None
    if not text.isdecimal() or int(text) > 86400:
        raise StageError(
            Cause.INVALID_SPEC, f"{RETRY_SECONDS_VARIABLE} takes 0 to 86400 seconds, not {text}"
        )
    return int(text)


def retry_config(seconds: int | None) -> "RetryConfig | None":
    """obstore's own ten retries are spent within seconds, which suits someone at a terminal."""
    if seconds is None:
        return None
    return {
        "retry_timeout": timedelta(seconds=min(seconds, SIGNATURE_SECONDS)),
        "max_retries": 2**31,
        "backoff": {
            "init_backoff": timedelta(milliseconds=100),
            "max_backoff": _LONGEST_BACKOFF,
            "base": 2,
        },
    }
