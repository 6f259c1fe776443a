"""Chooses a smoothing scale for each channel, by which inputs are divided and weights multiplied.

Each candidate is a power of the channels' sizes, as in SmoothQuant and AWQ. The one with the least
estimated error in the output wins, so a tensor that smoothing would not help is left alone.
"""

from collections.abc import Iterator
from typing import Final

import torch

from quantcal_api.schemes import QuantDType, QuantizationArgs, QuantizationScheme
from quantcal_worker.quantization.scaling import WeightScales, expand

_STRENGTHS: Final = tuple(step / 10 for step in range(1, 10))
_WEIGHT_ONLY: Final = (0.15, 0.25)
_WITH_FP4_INPUTS: Final = (0.4, 0.3)
"""Before refinement, scales have these powers of the sizes of the inputs and of the weights."""
_FP4_NOISE: Final = 0.01
"""Normal values lose about this share of their mean square in FP4."""
_WIDEST_RATIO: Final = 2.0**8
"""No scale is further from the typical one, which keeps a smoothed norm within float16's range."""


def choose_scales(
    scheme: QuantizationScheme, sample: torch.Tensor, mean_square: torch.Tensor, amax: torch.Tensor
) -> torch.Tensor:
    """`sample` holds some rows of the weights that read the input with these statistics."""
    power = sample.square().mean(0)

    def error(scales: torch.Tensor) -> float:
        smoothed = mean_square / scales.square()
        total = (_weight_noise(scheme.weights, sample * scales) * smoothed).sum(dtype=torch.float64)
        if scheme.input_activations:
            input_noise = _input_noise(scheme.input_activations, smoothed, amax / scales)
            total += (input_noise * power * scales.square()).sum(dtype=torch.float64)
        return float(total)

    return min(_candidates(mean_square.sqrt(), amax, power.sqrt()), key=error)


def scales_for_refinement(
    scheme: QuantizationScheme, sample: torch.Tensor, mean_square: torch.Tensor
) -> torch.Tensor:
    """Full Hessians undo much of a large channel's error, which `choose_scales` cannot foresee."""
    of_inputs, of_weights = _WITH_FP4_INPUTS if scheme.input_activations else _WEIGHT_ONLY
    weights = _relative(sample.square().mean(0).sqrt())
    scales = _relative(mean_square.sqrt()) ** of_inputs / weights**of_weights
    return scales.clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)


def _candidates(
    rms: torch.Tensor, amax: torch.Tensor, weights: torch.Tensor
) -> Iterator[torch.Tensor]:
    yield torch.ones_like(rms)
    for sizes in (rms, amax):
        for strength in _STRENGTHS:
            scales = _relative(sizes) ** strength / _relative(weights) ** (1 - strength)
            yield _relative(scales).clamp(1 / _WIDEST_RATIO, _WIDEST_RATIO)


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    """Divides by the median. A channel that was silent may not always be, so it counts as quiet."""
    typical = sizes.quantile(0.5, interpolation="lower")
    return (sizes / typical).clamp(min=1 / 32) if typical > 0 else torch.ones_like(sizes)


def _weight_noise(args: QuantizationArgs, weight: torch.Tensor) -> torch.Tensor:
    """Returns the variance of each column's rounding error."""
    if args.dtype is QuantDType.FP4:
        return _fp4_noise(args, weight.square().mean(0))
    steps = WeightScales(args, torch.float32, float(weight.abs().max())).minmax(weight)
    return expand(steps.square().mean(0, keepdim=True), args, 1, weight.shape[1]) / 12


def _fp4_noise(args: QuantizationArgs, mean_square: torch.Tensor) -> torch.Tensor:
    """A large value's error follows the value, and a small one's follows its group's scale."""
    groups = mean_square.view(-1, args.group_size or len(mean_square))
    return (_FP4_NOISE * (groups + groups.mean(1, keepdim=True)) / 2).minimum(groups).flatten()


def _input_noise(
    args: QuantizationArgs, mean_square: torch.Tensor, amax: torch.Tensor
) -> torch.Tensor:
    """Returns the variance of each channel's rounding error."""
    if args.dtype is QuantDType.FP4:
        return _fp4_noise(args, mean_square)
    if args.dtype.is_float:
        return torch.zeros_like(mean_square)  # It follows the value, whatever the scales are.
    peak = amax.max()
    if args.dynamic is True:
        # A token's own peak is a few times the size of the larger channels.
        peak = 4 * mean_square.square().mean().sqrt().sqrt() + mean_square.max().sqrt()
    return ((peak / args.dtype.max).square() / 12).minimum(mean_square)
