"""Accumulates the statistics of every site on one tensor-parallel rank, in constant memory."""

import itertools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

import torch

from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.channels import ChannelAccumulator
from quantcal_worker.engine.observers.tally import Accumulator, SiteShard, Tally
from quantcal_worker.statistics.observation import Statistics


class _Reduced(NamedTuple):
    """What one read of a tensor has found."""

    rows: torch.Tensor
    extremes: torch.Tensor
    """Short rows with the same extremes."""
    amax: torch.Tensor | None


def kernels_for(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return torch_kernels
    from quantcal_worker.engine.observers import triton_kernels

    return triton_kernels


class ActivationObserver:
    """Hooks call the `observe_` methods between `begin` and `end`. No method waits."""

    def __init__(
        self, shards: Iterable[SiteShard], device: torch.device, kernels: ModuleType
    ) -> None:
        self._shards, self._device, self._kernels = list(shards), device, kernels
        self._calls = itertools.count()
        self._held: _Reduced | None = None
        self.begin(histograms=False)

    def begin(
        self, *, histograms: bool, hessian: bool = False, start: int = 0, stride: int = 1
    ) -> None:
        """Starts a unit, and forgets everything that was seen before, warm-up passes included."""
        self._tally = Tally(self._shards, self._device, histograms=histograms)
        for accumulator in self._tally.accumulators.values():
            if channels := accumulator.shard.channels:
                accumulator.channels = ChannelAccumulator(
                    channels, hessian=hessian, start=start, stride=stride
                )

    def hold(self, values: torch.Tensor, *, channels: bool = False) -> None:
        """Reads once a tensor that several sites take, which must not change until `release`."""
        rows = _as_rows(values)
        amax = rows.new_zeros(rows.shape[1], dtype=torch.float32) if channels else None
        self._held = _Reduced(rows, self._kernels.row_extremes(rows, amax), amax)

    def release(self) -> None:
        self._held = None

    def observe_rows(self, name: str, values: torch.Tensor) -> None:
        accumulator, rows = self._accumulator(name), _as_rows(values)
        channels = accumulator.channels
        accumulator.tokens += len(rows)
        if not len(rows):
            return
        if (extremes := self._take_held(rows, channels)) is not None:
            self._kernels.observe_rows(extremes, accumulator.bounds)
        elif channels:
            self._kernels.observe_channels(rows, accumulator.bounds, channels.amax_for(rows))
        else:
            self._kernels.observe_rows(rows, accumulator.bounds)
        if channels:
            channels.add_products(rows)

    def observe_routed(self, name: str, values: torch.Tensor, ids: torch.Tensor) -> None:
        """Each row of `ids` names the experts that take that row of `values`."""
        accumulator, rows = self._accumulator(name), _as_rows(values)
        # Rows that do not match the ids go uncounted, so the unit's check names this site.
        if not len(rows) or len(rows) != len(ids):
            return
        channels = accumulator.channels
        if channels and channels.by_expert:
            if (squares := channels.squares_for(rows, len(accumulator.routed))) is not None:
                self._kernels.add_squares(rows, ids, squares)
            channels = None
        extremes = self._take_held(rows, channels)
        if extremes is None:
            extremes = (
                self._kernels.row_extremes(rows, channels.amax_for(rows)) if channels else rows
            )
        self._kernels.observe_routed(extremes, ids, accumulator.bounds, accumulator.routed)
        if channels:
            channels.add_products(rows)

    def observe_heads(self, name: str, values: torch.Tensor) -> None:
        accumulator = self._accumulator(name)
        heads = values.reshape(-1, len(accumulator.shard.slots), accumulator.shard.site.width)
        accumulator.tokens += len(heads)
        if len(heads):
            self._kernels.observe_heads(heads, accumulator.bounds, accumulator.histogram)

    def end(self) -> Callable[[], Statistics]:
        """Ends the unit. The result waits for the device, and returns the unit's statistics."""
        return self._tally.start_reading()

    def _accumulator(self, name: str) -> Accumulator:
        accumulator = self._tally.accumulators[name]
        accumulator.first_seen = min(accumulator.first_seen, next(self._calls))
        return accumulator

    def _take_held(
        self, rows: torch.Tensor, channels: ChannelAccumulator | None
    ) -> torch.Tensor | None:
        """If `hold` has read these rows, gives `channels` their amax and returns their extremes."""
        if not (held := self._held) or _layout(rows) != _layout(held.rows):
            return None
        if channels:
            if held.amax is None:
                return None
            channels.amax_for(rows).clamp_(min=held.amax)
        return held.extremes


def _as_rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1])


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
