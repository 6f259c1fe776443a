"""Chooses the scales of weights and inputs, and rounds values to the nearest under them."""

import math
from typing import Final

import torch
from torch.nn import functional

from quantcal_api.schemes import QuantDType, QuantizationArgs

TORCH_DTYPES: Final = {
    QuantDType.FP8: torch.float8_e4m3fn,
    QuantDType.INT8: torch.int8,
    QuantDType.INT4: torch.int8,
}
"""The types that hold one quantized value each, before a format packs them."""

_SCALE_OF_ZEROS: Final = 2.0**-14
"""Any scale suits zeros, but loaders divide by it, and some keep only the largest of several."""
_CLIPPING_RATIOS: Final = tuple(1 - step / 20 for step in range(10))


def tile_shape(args: QuantizationArgs, rows: int, columns: int) -> tuple[int, int]:
    """Returns the shape of the weights that share one scale."""
    if args.strategy == "tensor":
        return rows, columns
    return args.block_structure or (1, args.group_size or columns)


def scale_shape(args: QuantizationArgs, rows: int, columns: int) -> tuple[int, int]:
    height, width = tile_shape(args, rows, columns)
    return math.ceil(rows / height), math.ceil(columns / width)


def round_up(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds scales to values of `dtype`, as float32. Rounding down could clip a value."""
    nearest = scales.to(dtype)
    above = nearest.nextafter(torch.full_like(nearest, torch.inf))
    return torch.where(nearest.float() < scales, above, nearest).float()


def scale_for(amax: torch.Tensor, dtype: QuantDType, scale_dtype: torch.dtype) -> torch.Tensor:
    scales = (amax.double() / dtype.max).float()
    return round_up(torch.where(scales > 0, scales, _SCALE_OF_ZEROS), scale_dtype)


def input_scale(amax: float, dtype: QuantDType, scale_dtype: torch.dtype) -> torch.Tensor:
    return scale_for(torch.tensor([amax], dtype=torch.float64), dtype, scale_dtype)


def minmax_scales(
    weight: torch.Tensor, args: QuantizationArgs, scale_dtype: torch.dtype
) -> torch.Tensor:
    """Returns the scales under which each tile's largest weight just fits."""
    rows, columns = weight.shape
    height, width = tile_shape(args, rows, columns)
    tiles = functional.pad(weight.abs(), (0, -columns % width, 0, -rows % height))
    amax = tiles.view(len(tiles) // height, height, -1, width).amax((1, 3))
    return scale_for(amax, args.dtype, scale_dtype)


def mse_scales(
    weight: torch.Tensor, args: QuantizationArgs, scale_dtype: torch.dtype, importance: torch.Tensor
) -> torch.Tensor:
    """Returns the scales with the least error, weighted by column. Tiles must be one row high."""
    _, width = tile_shape(args, *weight.shape)
    tiles, importance = weight.view(len(weight), -1, width), importance.view(-1, width)
    best = widest = minmax_scales(weight, args, scale_dtype)
    least = torch.full_like(best, torch.inf)
    for ratio in _CLIPPING_RATIOS:
        scales = round_up(widest * ratio, scale_dtype)
        steps = tiles / scales[..., None]
        errors = nearest(steps, args.dtype).sub_(steps).square_().mul_(importance).sum(-1)
        errors *= scales.square()
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    return best


def expand(scales: torch.Tensor, args: QuantizationArgs, rows: int, columns: int) -> torch.Tensor:
    """Returns a scale for each weight, or a shape that broadcasts to that."""
    height, width = tile_shape(args, rows, columns)
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(width, 1)[:, :columns]
    return scales.repeat_interleave(height, 0)[:rows] if 1 < height < rows else scales


def nearest(steps: torch.Tensor, dtype: QuantDType) -> torch.Tensor:
    """Returns the nearest values that can be stored, as float32."""
    # A cast alone would turn an overflow into NaN.
    clamped = steps.clamp(dtype.min, dtype.max)
    return clamped.to(TORCH_DTYPES[dtype]).float() if dtype.is_float else clamped.round_()
