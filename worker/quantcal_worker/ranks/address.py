"""Where a Ray cluster is. Apart from `cluster`, so that it can be checked without importing Ray."""

from contextlib import suppress
from urllib.parse import urlsplit

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError


def host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise StageError(
        Cause.INVALID_SPEC, f"Ray's address must be HOST:PORT, such as head:6379, not {address}"
    )
