"""Accumulates the amax and the Hessian blocks of one site's input channels.

Sums never come from atomics, so that every run gives the same bits.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_worker.common.packing import pack
from quantcal_worker.statistics.channels import (
    FULL_CORRELATION,
    Channels,
    HessianBlocks,
    block_width,
)

_VALUES_AT_ONCE = 2**24
"""The most sums to copy at one time, because vLLM has set no memory aside for that."""


@dataclass(frozen=True)
class ChannelShard:
    """The input channels of a site that one tensor-parallel rank observes."""

    index: int = 0
    """Which of the equal ranges of the site's channels this rank sees."""
    by_expert: bool = False
    """Whether each expert has its own sums, of squares only: blocks would be too large."""


class ChannelAccumulator:
    """An accumulator lasts for one unit, and takes its width from the first tensor that it sees."""

    def __init__(self, shard: ChannelShard, *, hessian: bool, start: int, stride: int) -> None:
        """The Hessian's blocks are summed over the unit's tokens `[start::stride]`."""
        self.by_expert = shard.by_expert
        self.index, self._keeps_hessian, self._stride = shard.index, hessian, stride
        self._next, self.width, self.tokens = start, 0, 0
        self.amax: torch.Tensor | None = None
        self.blocks: torch.Tensor | None = None
        self.squares: torch.Tensor | None = None

    def amax_for(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the tensor that the observer's kernel raises while it reads `rows`."""
        if self.amax is None:
            self.width = rows.shape[1]
            self.amax = rows.new_zeros(self.width, dtype=torch.float32)
        return self.amax

    def add_products(self, rows: torch.Tensor) -> None:
        if not self._keeps_hessian:
            return
        taken = rows[self._next :: self._stride]
        self._next = (self._next - len(rows)) % self._stride
        if len(taken):
            self.tokens += len(taken)
            blocks = taken.unflatten(1, (-1, block_width(self.width))).transpose(0, 1)
            products = _products(blocks)
            self.blocks = products if self.blocks is None else self.blocks.add_(products)

    def squares_for(self, rows: torch.Tensor, experts: int) -> torch.Tensor | None:
        """Returns each expert's sums. They take every token, since a rare expert has few."""
        if self._keeps_hessian and self.squares is None:
            self.width = rows.shape[1]
            self.squares = rows.new_zeros(experts, self.width, dtype=torch.float32)
        return self.squares


def read_channels(
    accumulators: Mapping[str, ChannelAccumulator], routed: Mapping[str, NDArray[np.int64]]
) -> dict[str, Channels]:
    """Queues the copies to the host, which are valid once the caller has waited for the device.

    The sites are copied together, since a few operations for each would keep the device waiting.
    """
    amax = _copy_together({name: each.amax for name, each in accumulators.items()})
    squares = _copy_together({name: each.squares for name, each in accumulators.items()})
    hessians = {name: HessianBlocks(sums, routed[name], None) for name, sums in squares.items()}
    blocks = {name: each.blocks for name, each in accumulators.items() if each.blocks is not None}
    for name, diagonals, correlations in _copy_blocks(blocks):
        tokens = np.array([accumulators[name].tokens], np.int64)
        hessians[name] = HessianBlocks(diagonals.reshape(1, -1), tokens, correlations)
    return {
        name: Channels(amax.get(name), hessians.get(name), each.index * each.width)
        for name, each in accumulators.items()
        if each.width
    }


def _copy_together(tensors: Mapping[str, torch.Tensor | None]) -> dict[str, NDArray[Any]]:
    present = {name: each for name, each in tensors.items() if each is not None}
    copies: dict[str, NDArray[Any]] = {}
    for names in pack(present, lambda name: present[name].numel(), _VALUES_AT_ONCE):
        flat = to_host(torch.cat([present[name].flatten() for name in names]))
        parts = _cut(flat, [present[name].numel() for name in names])
        copies |= {
            name: part.reshape(present[name].shape) for name, part in zip(names, parts, strict=True)
        }
    return copies


def _copy_blocks(
    blocks: Mapping[str, torch.Tensor],
) -> Iterator[tuple[str, NDArray[np.float32], NDArray[np.int16]]]:
    """Yields each site with the diagonals and the correlations of its blocks."""
    for width in {each.shape[1] for each in blocks.values()}:
        alike = [name for name, each in blocks.items() if each.shape[1] == width]
        for names in pack(alike, lambda name: blocks[name].numel(), _VALUES_AT_ONCE):
            joined = torch.cat([blocks[name] for name in names])
            diagonals = joined.diagonal(dim1=1, dim2=2).contiguous()
            copies = to_host(diagonals), to_host(_correlations(joined, diagonals))
            counts = [len(blocks[name]) for name in names]
            yield from zip(names, *(_cut(copy, counts) for copy in copies), strict=True)


def _cut(array: NDArray[Any], sizes: list[int]) -> list[NDArray[Any]]:
    return np.split(array, np.cumsum(sizes[:-1]).astype(int))


def _products(blocks: torch.Tensor) -> torch.Tensor:
    """Multiplies [blocks, tokens, columns] by itself, and sums over the tokens in float32."""
    if blocks.is_cuda and blocks.dtype != torch.float32:
        return torch.bmm(blocks.mT, blocks, out_dtype=torch.float32)
    return torch.bmm(blocks.mT.float(), blocks.float())


def _correlations(blocks: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    roots = torch.where(squares > 0, squares.sqrt(), 1)
    scaled = blocks / roots[:, :, None] * (FULL_CORRELATION / roots[:, None, :])
    above = scaled.flatten(1).index_select(1, _above_diagonal(blocks.shape[1], blocks.device))
    return above.round_().clamp_(-FULL_CORRELATION, FULL_CORRELATION).short()


@cache
def _above_diagonal(width: int, device: torch.device) -> torch.Tensor:
    rows, columns = torch.triu_indices(width, width, 1, device=device)
    return torch.add(columns, rows, alpha=width)


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    # Without blocking, the copy goes to pinned memory, which is several times as fast.
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
