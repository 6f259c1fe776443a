"""Accumulates the statistics of every site on one tensor-parallel rank, in constant memory."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import ModuleType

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
        self._held: tuple[torch.Tensor, torch.Tensor] | None = None
        self.begin(histograms=False)

    def begin(self, *, histograms: bool, hessian: bool = False) -> None:
        """Starts a unit, and forgets everything that was seen before, warm-up passes included."""
        self._bounds[:, 0], self._bounds[:, 1] = torch.inf, -torch.inf
        self._routed.zero_()
        for accumulator in self._accumulators.values():
            accumulator.tokens, accumulator.histogram = 0, None
            if channels := accumulator.shard.channels:
                accumulator.channels = ChannelAccumulator(channels, self._kernels, hessian=hessian)
        self._histograms = None
        if histograms and self._with_histograms:
            heads = [len(accumulator.shard.slots) for accumulator in self._with_histograms]
            self._histograms = self._routed.new_zeros(sum(heads), PATTERNS)
            for accumulator, histogram in zip(
                self._with_histograms, self._histograms.split(heads), strict=True
            ):
                accumulator.histogram = histogram

    def hold(self, values: torch.Tensor) -> None:
        """Reduces once a tensor that several sites take. The tensor must not change until
        `release`.
        """
        rows = _as_rows(values)
        self._held = rows, self._kernels.row_extremes(rows)

    def release(self) -> None:
        self._held = None

    def observe_rows(self, name: str, values: torch.Tensor) -> None:
        accumulator, rows = self._accumulator(name), self._rows(values)
        accumulator.tokens += len(rows)
        if len(rows):
            self._kernels.observe_rows(rows, accumulator.bounds)
            if accumulator.channels:
                accumulator.channels.observe_rows(_as_rows(values))

    def observe_routed(self, name: str, values: torch.Tensor, ids: torch.Tensor) -> None:
        """Each row of `ids` names the experts that take that row of `values`."""
        accumulator, rows = self._accumulator(name), self._rows(values)
        # Rows that do not match the ids go uncounted, so the unit's check names this site.
        if len(rows) and len(rows) == len(ids):
            self._kernels.observe_routed(rows, ids, accumulator.bounds, accumulator.routed)
            if accumulator.channels:
                accumulator.channels.observe_routed(_as_rows(values), ids, len(accumulator.routed))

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

    def _rows(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the rows to reduce. For the held tensor, those are each row's two extremes."""
        rows = _as_rows(values)
        if self._held and _layout(rows) == _layout(self._held[0]):
            return self._held[1]
        return rows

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
