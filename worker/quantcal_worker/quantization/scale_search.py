"""Searches for the scales of 4-bit weights that cause the least error in the module's output."""

from collections.abc import Iterator
from typing import Final

import torch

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
    tiles = weight.view(len(weight), -1, width)
    best = widest = allowed.minmax(weight)
    least = torch.full_like(best, torch.inf)
    for scales in _candidates(widest, allowed, signed):
        steps = tiles / scales[..., None]
        misses = nearest(steps, allowed.args.dtype).sub_(steps)
        if hessian.ndim == 1:
            errors = misses.square_().mul_(hessian.view(-1, width)).sum(-1)
        else:
            errors = torch.bmm(misses.transpose(0, 1), hessian).transpose(0, 1).mul_(misses).sum(-1)
        errors *= scales.square()
        best, least = torch.where(errors < least, scales, best), torch.minimum(errors, least)
    return best


def diagonal_blocks(hessian: torch.Tensor, width: int) -> torch.Tensor:
    """Returns the narrower blocks on the diagonals of [blocks, columns, columns], in order."""
    parts = hessian.unflatten(2, (-1, width)).unflatten(1, (-1, width))
    blocks: torch.Tensor = parts.diagonal(dim1=1, dim2=3)
    return blocks.permute(0, 3, 1, 2).flatten(0, 1)


def _candidates(
    widest: torch.Tensor, allowed: WeightScales, signed: bool
) -> Iterator[torch.Tensor]:
    if allowed.args.dtype.is_float:
        ratios, signed = (_NVFP4_RATIOS if allowed.global_scale else _MX_RATIOS), False
    else:
        ratios = _SIGNED_RATIOS if signed else _INTEGER_RATIOS
    for ratio in ratios:
        yield (scales := allowed.round_up(widest * ratio))
        if signed:
            yield -scales
