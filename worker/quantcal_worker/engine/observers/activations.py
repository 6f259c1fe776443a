"""Accumulates the statistics of every site on one tensor-parallel rank, in constant memory."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch

from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.channels import ChannelAccumulator, ChannelShard
from quantcal_worker.statistics.observation import (
    PATTERNS,
    Histogram,
    Observation,
    Site,
    Statistics,
)


@dataclass(frozen=True)
class SiteShard:
    """The part of a site that one tensor-parallel rank sees."""

    site: Site
    slots: range
    counts_tokens: bool = True
    """Whether this rank counts tokens. Where ranks see the same tokens, only one counts them."""
    mirrors: str | None = None
    """The site whose statistics this one takes, in place of its own."""
    channels: ChannelShard | None = None


@dataclass
class _Accumulator:
    shard: SiteShard
    rows: slice
    """The site's rows in the observer's tables. `bounds` and `routed` are views of those rows."""
    bounds: torch.Tensor
    routed: torch.Tensor
    """The tokens routed to each expert, which are counted on the device."""
    tokens: int = 0
    """The tokens that every slot saw, which are counted on the host."""
    histogram: torch.Tensor | None = None
    channels: ChannelAccumulator | None = None
    first_seen: float = math.inf
    """When the site first saw a tensor. Results are sorted by this, as in the forward pass."""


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
    """Hooks call the `observe_` methods between `begin` and `read`. Only `read` waits."""

    def __init__(
        self, shards: Iterable[SiteShard], device: torch.device, kernels: ModuleType
    ) -> None:
        shards = list(shards)
        self._kernels = kernels
        slots = sum(len(shard.slots) for shard in shards)
        self._bounds = torch.empty(slots, 2, dtype=torch.float32, device=device)
        self._routed = torch.empty(slots, dtype=torch.int32, device=device)
        self._histograms: torch.Tensor | None = None
        self._accumulators: dict[str, _Accumulator] = {}
        start = 0
        for shard in shards:
            rows = slice(start, start := start + len(shard.slots))
            accumulator = _Accumulator(shard, rows, self._bounds[rows], self._routed[rows])
            self._accumulators[shard.site.name] = accumulator
        self._with_histograms = [
            accumulator
            for accumulator in self._accumulators.values()
            if accumulator.shard.site.pattern_type and not accumulator.shard.mirrors
        ]
        self._calls = itertools.count()
        self._held: _Reduced | None = None
        self.begin(histograms=False)

    def begin(
        self, *, histograms: bool, hessian: bool = False, start: int = 0, stride: int = 1
    ) -> None:
        """Starts a unit, and forgets everything that was seen before, warm-up passes included."""
        self._bounds[:, 0], self._bounds[:, 1] = torch.inf, -torch.inf
        self._routed.zero_()
        for accumulator in self._accumulators.values():
            accumulator.tokens, accumulator.histogram = 0, None
            if channels := accumulator.shard.channels:
                accumulator.channels = ChannelAccumulator(
                    channels, hessian=hessian, start=start, stride=stride
                )
        self._histograms = None
        if histograms and self._with_histograms:
            heads = [len(accumulator.shard.slots) for accumulator in self._with_histograms]
            self._histograms = self._routed.new_zeros(sum(heads), PATTERNS)
            for accumulator, histogram in zip(
                self._with_histograms, self._histograms.split(heads), strict=True
            ):
                accumulator.histogram = histogram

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
            channels.add_squares(rows, ids, len(accumulator.routed))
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

    def read(self) -> Statistics:
        """Waits for the device and returns the statistics. Other ranks' slots come back empty."""
        routed = self._routed.cpu().numpy()
        channels = {
            name: accumulator.channels.read(routed[accumulator.rows])
            for name, accumulator in self._accumulators.items()
            if accumulator.channels
        }
        # This copy also waits for those of the channels. Adding 0 turns -0.0 into 0.0.
        bounds = self._bounds.cpu().numpy() + 0
        histograms = self._read_histograms()
        statistics: Statistics = {}
        for name, accumulator in sorted(
            self._accumulators.items(), key=lambda item: item[1].first_seen
        ):
            shard, site = accumulator.shard, accumulator.shard.site
            if shard.mirrors in statistics:
                statistics[name] = replace(statistics[shard.mirrors], site=site, channels=None)
                continue
            observation = Observation.empty(site, histograms.get(name), channels.get(name))
            statistics[name] = observation
            own_slots = slice(shard.slots.start, shard.slots.stop)
            observation.low[own_slots], observation.high[own_slots] = bounds[accumulator.rows].T
            if shard.counts_tokens:
                observation.tokens[own_slots] = accumulator.tokens + routed[accumulator.rows]
        return statistics

    def _accumulator(self, name: str) -> _Accumulator:
        accumulator = self._accumulators[name]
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

    def _read_histograms(self) -> dict[str, Histogram]:
        if self._histograms is None:
            return {}
        # The histograms are compacted on the device, as about one pattern in fifteen occurs.
        flat = self._histograms.flatten()
        occupied = flat.nonzero().flatten()
        bins, counts = occupied.int().cpu().numpy(), flat[occupied].cpu().numpy()
        histograms, first_row = {}, 0
        for accumulator in self._with_histograms:
            own_slots = accumulator.shard.slots
            edges = np.array([first_row, first_row + len(own_slots)], np.int32) * PATTERNS
            part = slice(*bins.searchsorted(edges))
            histograms[accumulator.shard.site.name] = Histogram(
                bins[part] + (own_slots.start - first_row) * PATTERNS, counts[part].astype(np.int64)
            )
            first_row += len(own_slots)
        return histograms


def _as_rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1])


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
