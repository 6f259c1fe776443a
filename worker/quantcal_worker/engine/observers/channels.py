"""Accumulates the amax and the Hessian blocks of one site's input channels.

Sums come from matrix products and never from atomics, so that every run gives the same bits.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_worker.statistics.channels import (
    FULL_CORRELATION,
    Channels,
    HessianBlocks,
    block_width,
)

_VALUES_AT_ONCE = 2**26
"""The most squares to hold at one time, because vLLM has set no memory aside for them."""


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
        self._index, self._keeps_hessian, self._stride = shard.index, hessian, stride
        self._next, self._width, self._tokens = start, 0, 0
        self._amax: torch.Tensor | None = None
        self._blocks: torch.Tensor | None = None
        self._squares: torch.Tensor | None = None

    def amax_for(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the tensor that the observer's kernel raises while it reads `rows`."""
        if self._amax is None:
            self._width = rows.shape[1]
            self._amax = rows.new_zeros(self._width, dtype=torch.float32)
        return self._amax

    def add_products(self, rows: torch.Tensor) -> None:
        if not self._keeps_hessian:
            return
        taken = rows[self._next :: self._stride]
        self._next = (self._next - len(rows)) % self._stride
        if len(taken):
            self._tokens += len(taken)
            blocks = taken.unflatten(1, (-1, block_width(self._width))).transpose(0, 1)
            self._blocks = _plus(self._blocks, _products(blocks, blocks))

    def add_squares(self, rows: torch.Tensor, ids: torch.Tensor, experts: int) -> None:
        """Takes every token, since an expert that is seldom chosen has none to spare."""
        if self._keeps_hessian:
            self._width = rows.shape[1]
            step = _VALUES_AT_ONCE // max(self._width, experts)
            for part, chosen in zip(rows.split(step), ids.split(step), strict=True):
                self._squares = _plus(self._squares, _squares_by_expert(part, chosen, experts))

    def read(self, routed: NDArray[np.int32]) -> Channels | None:
        """Starts the copies to the host, which are valid once the caller waits for the device."""
        hessian = None
        if self._squares is not None:
            hessian = HessianBlocks(_fetch(self._squares), routed.astype(np.int64), None)
        elif self._blocks is not None:
            squares = self._blocks.diagonal(dim1=1, dim2=2)
            hessian = HessianBlocks(
                _fetch(squares.reshape(1, -1).contiguous()),
                np.array([self._tokens], np.int64),
                _fetch(_correlations(self._blocks, squares)),
            )
        amax = None if self._amax is None else _fetch(self._amax)
        return Channels(amax, hessian, self._index * self._width) if self._width else None


def _plus(total: torch.Tensor | None, term: torch.Tensor) -> torch.Tensor:
    return term if total is None else total.add_(term)


def _products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiplies two [batch, tokens, columns] tensors, and sums over the tokens in float32."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left.mT, right, out_dtype=torch.float32)
    return torch.bmm(left.mT.float(), right.float())


def _squares_by_expert(rows: torch.Tensor, ids: torch.Tensor, experts: int) -> torch.Tensor:
    """`ids` is [rows, 1], where -1 is padding."""
    # A float16 square overflows from 256 on. bfloat16 has the range of float32.
    squares = (rows.bfloat16() if rows.dtype == torch.float16 else rows).square()
    # A padded row may hold a NaN, which a product with zero would keep.
    squares.masked_fill_(ids < 0, 0)
    chosen = (ids == torch.arange(experts, device=ids.device)).to(squares.dtype)
    return _products(chosen[None], squares[None])[0]


def _correlations(blocks: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    roots = torch.where(squares > 0, squares.sqrt(), 1)
    scaled = blocks / roots[:, :, None] * (FULL_CORRELATION / roots[:, None, :])
    above = scaled.flatten(1).index_select(1, _above_diagonal(blocks.shape[1], blocks.device))
    return above.round_().clamp_(-FULL_CORRELATION, FULL_CORRELATION).short()


@cache
def _above_diagonal(width: int, device: torch.device) -> torch.Tensor:
    rows, columns = torch.triu_indices(width, width, 1, device=device)
    return torch.add(columns, rows, alpha=width)


def _fetch(tensor: torch.Tensor) -> NDArray[Any]:
    # Without blocking, the copy goes to pinned memory, which is several times as fast.
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()
