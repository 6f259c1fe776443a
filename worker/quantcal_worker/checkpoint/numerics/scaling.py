"""Scales, and rounding to the nearest value under them."""

import math
from typing import Final

import torch
from torch.nn import functional

from quantcal_worker.checkpoint.methods import BLOCK, Number, Weights

_FOR_ZEROS: Final = 2.0**-14
"""Any scale suits zeros, but loaders divide by it, and some keep only the largest of several."""

_CLIPPINGS: Final = tuple(1 - step / 20 for step in range(10))


def tile_shape(weights: Weights, rows: int, columns: int) -> tuple[int, int]:
    """The weights that share one scale."""
    match weights.scaled_by:
        case "tensor":
            return rows, columns
        case "block":
            return BLOCK, BLOCK
    return 1, weights.group_size or columns


def scale_shape(weights: Weights, rows: int, columns: int) -> tuple[int, int]:
    height, width = tile_shape(weights, rows, columns)
    return math.ceil(rows / height), math.ceil(columns / width)


def round_up(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To a value of `dtype`, as float32. Upward, where it cannot clip the largest value."""
    nearest = scales.to(dtype)
    above = nearest.nextafter(torch.full_like(nearest, torch.inf))
    return torch.where(nearest.float() < scales, above, nearest).float()


def scale_for(peaks: torch.Tensor, number: Number, dtype: torch.dtype) -> torch.Tensor:
    scales = (peaks.double() / number.most).float()
    return round_up(torch.where(scales > 0, scales, _FOR_ZEROS), dtype)


def input_scale(peak: float, number: Number, dtype: torch.dtype) -> torch.Tensor:
    return scale_for(torch.tensor([peak], dtype=torch.float64), number, dtype)


def peak_scales(values: torch.Tensor, weights: Weights, dtype: torch.dtype) -> torch.Tensor:
    """Under which each tile's largest weight just fits."""
    rows, columns = values.shape
    height, width = tile_shape(weights, rows, columns)
    tiles = functional.pad(values.abs(), (0, -columns % width, 0, -rows % height))
    peaks = tiles.view(len(tiles) // height, height, -1, width).amax((1, 3))
    return scale_for(peaks, weights.number, dtype)


def clipped_scales(
    values: torch.Tensor, weights: Weights, dtype: torch.dtype, importance: torch.Tensor
) -> torch.Tensor:
    """For tiles one row high: those with the least error, with each column's weighted."""
    _, width = tile_shape(weights, *values.shape)
    tiles, importance = values.view(len(values), -1, width), importance.view(-1, width)
    best = widest = peak_scales(values, weights, dtype)
    least = torch.full_like(best, torch.inf)
    for share in _CLIPPINGS:
        scales = round_up(widest * share, dtype)
        steps = tiles / scales[..., None]
        errors = nearest(steps, weights.number).sub_(steps).square_().mul_(importance).sum(-1)
        errors *= scales.square()
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    return best


def spread(scales: torch.Tensor, weights: Weights, rows: int, columns: int) -> torch.Tensor:
    """A scale for each weight, or a shape that broadcasts to that."""
    height, width = tile_shape(weights, rows, columns)
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(width, 1)[:, :columns]
    return scales.repeat_interleave(height, 0)[:rows] if 1 < height < rows else scales


def nearest(steps: torch.Tensor, number: Number) -> torch.Tensor:
    """The nearest values that can be stored, as float32."""
    # A cast alone would turn an overflow into NaN.
    clamped = steps.clamp(number.least, number.most)
    return clamped.to(torch.float8_e4m3fn).float() if number is Number.FP8 else clamped.round_()
