"""Stops NaN and infinity on their way from the source, and on their way into the checkpoint."""

import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError


def check_source(name: str, values: torch.Tensor) -> torch.Tensor:
    """A cast to an integer would hide what this finds."""
    if not _is_finite(values):
        raise StageError(Cause.NOT_FINITE, f"{name} holds NaN or infinity")
    return values


def check_result(name: str, values: torch.Tensor) -> torch.Tensor:
    if not _is_finite(values):
        raise StageError(
            Cause.NOT_FINITE,
            f"{name} would be published with NaN or infinity, as {values.dtype}. Check the "
            "source's weights. If they are sound, add the module to quantization.ignore",
        )
    return values


def _is_finite(values: torch.Tensor) -> bool:
    """Unlike torch's own test, this makes no mask."""
    if not values.is_floating_point() or not values.numel():
        return True
    if values.dtype == torch.float8_e4m3fn:
        # It has no infinity, and its two NaNs are the largest signed and unsigned bytes.
        return bool(values.view(torch.int8).max() < 0x7F and values.view(torch.uint8).max() < 0xFF)
    return bool(torch.stack(values.aminmax()).isfinite().all())
