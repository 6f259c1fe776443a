"""Quantizes tensors to FP8 (e4m3fn). A stored value times its scale is the real value."""

import torch

from quantcal_api.schemes import QuantDType


def quantize(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    # The cast alone would turn an overflow into NaN.
    steps = (values.float() / scale).clamp_(QuantDType.FP8.min, QuantDType.FP8.max)
    return steps.to(torch.float8_e4m3fn)
