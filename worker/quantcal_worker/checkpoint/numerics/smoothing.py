"""Chooses a factor for each channel, by which inputs are divided and weights multiplied.

Each candidate is a power of the channels' sizes. The one with the least estimated error in the
output wins, so a tensor that smoothing would not help is left alone.
"""

from collections.abc import Iterator
from typing import Final

import torch

from quantcal_worker.checkpoint.methods import Inputs, Method, Number
from quantcal_worker.checkpoint.numerics.scaling import peak_scales, spread

_STRENGTHS: Final = tuple(step / 10 for step in range(1, 10))
_WIDEST: Final = 2.0**8
"""Either way from the typical factor. It keeps a folded norm within float16's range."""


def choose_factors(
    method: Method, sample: torch.Tensor, energy: torch.Tensor, peaks: torch.Tensor
) -> torch.Tensor:
    """`sample` is some rows of the weights that read the tensor. `energy` is its mean squares."""
    power = sample.square().mean(0)

    def error(factors: torch.Tensor) -> float:
        smoothed = energy / factors.square()
        steps = peak_scales(sample * factors, method.weights, torch.float32)
        weight_noise = (
            spread(steps.square().mean(0, keepdim=True), method.weights, 1, len(power)) / 12
        )
        total = (weight_noise * smoothed).sum(dtype=torch.float64)
        if method.inputs:
            input_noise = _input_noise(method.inputs, smoothed, peaks / factors)
            total += (input_noise * power * factors.square()).sum(dtype=torch.float64)
        return float(total)

    return min(_candidates(energy.sqrt(), peaks, power.sqrt()), key=error)


def _candidates(
    rms: torch.Tensor, peaks: torch.Tensor, weights: torch.Tensor
) -> Iterator[torch.Tensor]:
    yield torch.ones_like(rms)
    for sizes in (rms, peaks):
        for strength in _STRENGTHS:
            factors = _relative(sizes) ** strength / _relative(weights) ** (1 - strength)
            yield _relative(factors).clamp(1 / _WIDEST, _WIDEST)


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    """To the median. A channel that was silent may not always be, so it counts as quiet."""
    typical = sizes.quantile(0.5, interpolation="lower")
    return (sizes / typical).clamp(min=1 / 32) if typical > 0 else torch.ones_like(sizes)


def _input_noise(inputs: Inputs, energy: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
    """The variance of each channel's rounding error."""
    if inputs.number is Number.FP8:
        return torch.zeros_like(energy)  # In proportion to the value, whatever the factors.
    # A token's own peak is a few times the size of the larger channels.
    peak = (
        peaks.max()
        if inputs.static
        else 4 * energy.square().mean().sqrt().sqrt() + energy.max().sqrt()
    )
    return ((peak / inputs.number.most).square() / 12).minimum(energy)
