"""Chooses the scales of weights and inputs, and rounds values to the nearest under them."""

import math
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch
from torch.nn import functional

from quantcal_api.schemes import QuantDType, QuantizationArgs

TORCH_DTYPES: Final = {
    QuantDType.FP8: torch.float8_e4m3fn,
    QuantDType.FP4: torch.float8_e4m3fn,
    QuantDType.INT8: torch.int8,
    QuantDType.INT4: torch.int8,
}
"""The types that hold one quantized value each, before a format packs them."""

_SCALE_OF_ZEROS: Final = 2.0**-14
"""Any scale suits zeros, but loaders divide by it, and some keep only the largest of several."""
_GROUP_SCALES: Final = (2.0**-6, 448.0)
"""The range of NVFP4's group scales. Marlin takes a smaller one for zero."""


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


def input_scale(amax: float, args: QuantizationArgs, scale_dtype: torch.dtype) -> torch.Tensor:
    """With two levels, this is the global scale, under which the widest group's scale just fits."""
    if args.strategy == "tensor_group":
        amax /= _GROUP_SCALES[1]
    return scale_for(torch.tensor([amax], dtype=torch.float64), args.dtype, scale_dtype)


@dataclass(frozen=True)
class WeightScales:
    """The scales that one fused module's weights can have."""

    args: QuantizationArgs
    dtype: torch.dtype
    """The type that the loader holds scales in, unless `args` names one."""
    amax: float
    """The largest weight of all the module's members."""

    @property
    def global_scale(self) -> float | None:
        """The factor in every group's scale, where there are two levels.

        As a power of two it has an exact reciprocal, which some formats store. It leaves room for
        a group's scale to be 1.75 times what just fits.
        """
        if self.args.strategy != "tensor_group":
            return None
        least = (self.amax or 1) / self.args.dtype.max / 256
        return float(2.0 ** math.ceil(math.log2(least)))

    def round_up(self, scales: torch.Tensor) -> torch.Tensor:
        """Returns the next scales that can be stored, with any global scale multiplied in."""
        if unit := self.global_scale:
            return _round_up_to_bits((scales / unit).clamp(*_GROUP_SCALES), 3) * unit
        if self.args.scale_dtype == "float8_e8m0fnu":
            return _round_up_to_bits(scales, 0)
        return round_up(scales, self.dtype)

    def minmax(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the scales under which each tile's largest weight just fits."""
        if self.args.strategy == "tensor":
            # With unequal scales in a fused module, vLLM would round the weights again at load.
            amax = torch.tensor([[self.amax]], device=weight.device)
        else:
            rows, columns = weight.shape
            height, width = tile_shape(self.args, rows, columns)
            tiles = functional.pad(weight.abs(), (0, -columns % width, 0, -rows % height))
            amax = tiles.view(len(tiles) // height, height, -1, width).amax((1, 3))
        return self.round_up(scale_for(amax, self.args.dtype, torch.float32))


class Rounded(NamedTuple):
    """A quantized weight. Its values have one of `TORCH_DTYPES`, and its scales are float32."""

    values: torch.Tensor
    scales: torch.Tensor
    global_scale: float | None

    def expanded(self, args: QuantizationArgs) -> torch.Tensor:
        return self.values.float() * expand(self.scales, args, *self.values.shape)


def _round_up_to_bits(values: torch.Tensor, mantissa: int) -> torch.Tensor:
    """Rounds positive float32 values up to those that have a mantissa of so many bits."""
    dropped = (1 << 23 - mantissa) - 1
    return ((values.view(torch.int32) + dropped) & ~dropped).view(torch.float32)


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
    if dtype is QuantDType.FP4:
        # Its values are 0.5 apart up to 2, 1 apart up to 4, and 2 apart from there.
        gaps = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(0.5)
        return clamped.div_(gaps).round_().mul_(gaps)
    return clamped.to(TORCH_DTYPES[dtype]).float() if dtype.is_float else clamped.round_()
