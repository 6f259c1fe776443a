"""Defines the statistics of a site's input channels, and how two of them merge.

The sums are floats, so the order of merging shows in their last bits. It is always the plan's.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

WIDEST_BLOCK = 128
FULL_CORRELATION = 2**15 - 1


@cache
def block_width(channels: int) -> int:
    return next(width for width in range(WIDEST_BLOCK, 0, -1) if channels % width == 0)


@dataclass(frozen=True)
class HessianBlocks:
    """The diagonal blocks of X^T X, stored in a quarter of the bytes that float32 would take."""

    squares: NDArray[np.float32]
    """[slots, channels], summed over tokens. The slots are experts, or there is one."""
    tokens: NDArray[np.int64]
    correlations: NDArray[np.int16] | None
    """Each block's entries above the diagonal, row by row, as correlations in 16 bits."""

    def add(self, other: "HessianBlocks") -> "HessianBlocks":
        """Sums the same channels over other tokens."""
        squares, correlations = self.squares + other.squares, None
        if self.correlations is not None:
            whole = np.where(squares > 0, squares, 1)
            summed = self._scaled(self.squares / whole) + other._scaled(other.squares / whole)
            correlations = summed.round().clip(-FULL_CORRELATION, FULL_CORRELATION).astype(np.int16)
        return HessianBlocks(squares, self.tokens + other.tokens, correlations)

    def join(self, other: "HessianBlocks") -> "HessianBlocks":
        """Appends the next tensor-parallel rank's channels, over the same tokens."""
        squares = np.concatenate([self.squares, other.squares], axis=1)
        return HessianBlocks(squares, self.tokens, _joined(self.correlations, other.correlations))

    def mean_squares(self) -> NDArray[np.float32]:
        return np.asarray(self.squares / self.tokens.clip(min=1)[:, None], np.float32)

    def mean_blocks(self) -> NDArray[np.float32] | None:
        if self.correlations is None:
            return None
        diagonals = self.mean_squares().reshape(len(self.correlations), -1)
        count, width = diagonals.shape
        blocks = np.empty((count, width, width), np.float32)
        rows, columns = _above_diagonal(width)
        products = self._scaled(diagonals) / FULL_CORRELATION
        blocks[:, rows, columns] = blocks[:, columns, rows] = products
        blocks[:, range(width), range(width)] = diagonals
        return blocks

    def _scaled(self, squares: NDArray[np.float32]) -> NDArray[np.float32]:
        assert self.correlations is not None
        roots = np.sqrt(squares).reshape(len(self.correlations), -1)
        rows, columns = _above_diagonal(roots.shape[1])
        products: NDArray[np.float32] = roots.take(rows, axis=1) * roots.take(columns, axis=1)
        products *= self.correlations
        return products


@dataclass(frozen=True)
class Channels:
    amax: NDArray[np.float32] | None
    """Each channel's largest magnitude."""
    hessian: HessianBlocks | None
    first: int = 0
    """The index of the first channel, if these are one tensor-parallel rank's channels."""

    def merge(self, other: "Channels") -> "Channels":
        """Merges the same channels over other tokens, or the next channels over the same tokens."""
        mine, theirs = self.hessian, other.hessian
        if other.first != self.first:
            if other.first != self.first + self._width():
                raise ValueError("the ranks' channels are out of order")
            joined = mine and theirs and mine.join(theirs)
            return Channels(_joined(self.amax, other.amax), joined, self.first)
        amax = self.amax
        if amax is not None and other.amax is not None:
            amax = np.maximum(amax, other.amax)
        return Channels(amax, mine.add(theirs) if mine and theirs else mine or theirs, self.first)

    def _width(self) -> int:
        if self.hessian:
            return int(self.hessian.squares.shape[1])
        return 0 if self.amax is None else len(self.amax)


def _joined(left: NDArray[Any] | None, right: NDArray[Any] | None) -> NDArray[Any] | None:
    return None if left is None or right is None else np.concatenate([left, right])


@cache
def _above_diagonal(width: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    return np.triu_indices(width, 1)
