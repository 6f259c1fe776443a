"""The progress of a calibration. The driver serves it over HTTP, and the operator fetches it.

There is no other route, since the operator cannot reach storage, nor the driver the API server.
"""

from typing import Final

from pydantic import Field

from quantcal_api.base import ApiModel

PROGRESS_PATH: Final = "/progress"

_LARGEST: Final = 2**53


class Progress(ApiModel):
    samples_done: int = Field(ge=0, le=_LARGEST)
    """The number of samples that are calibrated, counting earlier attempts."""
    tokens_per_second: int | None = Field(None, ge=0, le=_LARGEST)
    """The recent rate of all replicas together."""
    seconds_left: int | None = Field(None, ge=0, le=_LARGEST)
    """The time until calibration ends, at the recent rate."""
