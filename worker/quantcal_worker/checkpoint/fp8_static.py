"""The fp8-static scheme: one scale for a fused module's weights, and one for its input."""

import math

import torch

from quantcal_api.outcome import Cause
from quantcal_worker import fp8
from quantcal_worker.errors import StageError

TENSORS = ("weight", "weight_scale", "input_scale")
"""What each quantized module has in the checkpoint."""


def quantize_group(
    weights: dict[str, torch.Tensor], input_scale: torch.Tensor
) -> dict[str, torch.Tensor]:
    """With unequal scales in a group, vLLM would round the weights a second time at load."""
    peaks = {module: float(weight.abs().max()) for module, weight in weights.items()}
    for module, peak in peaks.items():
        if not math.isfinite(peak):
            raise StageError(Cause.NOT_FINITE, f"{module}.weight holds NaN or infinity")
    scale = fp8.scale_for(max(peaks.values()))
    tensors: dict[str, torch.Tensor] = {}
    for module, weight in weights.items():
        # safetensors refuses tensors that share memory.
        parts = (fp8.quantize(weight, scale), scale.reshape(1).clone(), input_scale.clone())
        tensors |= {f"{module}.{name}": part for name, part in zip(TENSORS, parts, strict=True)}
    return tensors
