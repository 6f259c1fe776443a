"""Settings for a job's pods."""

from quantcal_api.base import ApiModel


class Pods(ApiModel):
    image: str | None = None
    """The worker image."""
