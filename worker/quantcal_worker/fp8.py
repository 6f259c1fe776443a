"""The e4m3fn number format. A stored value times its scale is the real value."""

import torch

LARGEST = 448.0


def scale_for(amax: float) -> torch.Tensor:
    """Any scale suits a tensor of zeros, but loaders divide by it, so it is never zero."""
    return torch.tensor(amax / LARGEST or 1.0, dtype=torch.float32)


def quantize(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    # The cast alone would turn an overflow into NaN.
    return (values.float() / scale).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
