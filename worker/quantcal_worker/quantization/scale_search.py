"""Searches for the scales of 4-bit weights that cause the least error in the module's output."""

from functools import cache
from typing import Final

import torch

from quantcal_api.schemes import QuantDType
from quantcal_worker.quantization.scaling import WeightScales, nearest, tile_shape

_INTEGER_RATIOS: Final = tuple(1 - step / 20 for step in range(10))
_SIGNED_RATIOS: Final = tuple(0.95 - step / 40 for step in range(15))
_NVFP4_RATIOS: Final = tuple(2 ** (step / 10) for step in range(-4, 7))
"""Above 1, a group's largest weight lands on 4 and not on 6, which spares it the widest gap."""
_MX_RATIOS: Final = (1, 0.5)


def search_scales(
    weight: torch.Tensor, allowed: WeightScales, hessian: torch.Tensor, *, signed: bool = False
) -> torch.Tensor:
    """Returns a scale for each tile, which must be one row high.

    `hessian` is that of the input: its diagonal, or one block for each tile of a row. With
    `signed`, a negative scale may put a tile's largest weight on the integers' longer side.
    """
    _, width = tile_shape(allowed.args, *weight.shape)
    tiles, widest = weight.view(len(weight), -1, width), allowed.minmax(weight)
    candidates = _candidates(widest, allowed, signed)
    errors = tile_errors(tiles, candidates, hessian, allowed.args.dtype)
    least, best = errors.nan_to_num_(torch.inf, torch.inf).min(0, keepdim=True)
    return torch.where(least < torch.inf, candidates.gather(0, best), widest)[0]


def tile_errors(
    tiles: torch.Tensor, candidates: torch.Tensor, hessian: torch.Tensor, dtype: QuantDType
) -> torch.Tensor:
    """`tiles` is [rows, groups, width]. The candidates and errors are [count, rows, groups]."""
    if tiles.is_cuda:
        from quantcal_worker.quantization import triton_rounding

        return triton_rounding.tile_errors(tiles, candidates, hessian, dtype)

    def errors_under(scales: torch.Tensor) -> torch.Tensor:
        steps = tiles / scales[..., None]
        misses = nearest(steps, dtype).sub_(steps)
        if hessian.ndim == 1:
            return misses.square_().mul_(hessian.view(tiles.shape[1:])).sum(-1)
        return torch.bmm(misses.transpose(0, 1), hessian).transpose(0, 1).mul_(misses).sum(-1)

    return torch.stack([errors_under(scales) * scales.square() for scales in candidates])


def diagonal_blocks(hessian: torch.Tensor, width: int) -> torch.Tensor:
    """Returns the narrower blocks on the diagonals of [blocks, columns, columns], in order."""
    parts = hessian.unflatten(2, (-1, width)).unflatten(1, (-1, width))
    blocks: torch.Tensor = parts.diagonal(dim1=1, dim2=3)
    return blocks.permute(0, 3, 1, 2).flatten(0, 1)


def _candidates(widest: torch.Tensor, allowed: WeightScales, signed: bool) -> torch.Tensor:
    if allowed.args.dtype.is_float:
        ratios, signed = (_NVFP4_RATIOS if allowed.global_scale else _MX_RATIOS), False
    else:
        ratios = _SIGNED_RATIOS if signed else _INTEGER_RATIOS
    scales = allowed.round_up(widest * _on_device(ratios, widest.device))
    return torch.stack([scales, -scales], 1).flatten(0, 1) if signed else scales


@cache
def _on_device(ratios: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """A copy for each search would wait for the GPU."""
    return torch.tensor(ratios, dtype=torch.float32, device=device)[:, None, None]
