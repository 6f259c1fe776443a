"""Holds one unit's sums on the device, and reads them back as statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_worker.engine.observers.channels import (
    ChannelAccumulator,
    ChannelShard,
    read_channels,
    to_host,
)
from quantcal_worker.statistics.channels import Channels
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

    def in_all_slots(self, own: NDArray[Any], empty: float) -> NDArray[Any]:
        """Returns a value for each of the site's slots, with `empty` in those of other ranks."""
        if len(own) == self.site.slots:
            return own
        others = self.slots.start, self.site.slots - self.slots.stop
        return np.pad(own, others, constant_values=empty)


@dataclass
class Accumulator:
    shard: SiteShard
    rows: slice
    """The site's rows in the tally's tables. `bounds` and `routed` are views of those rows."""
    bounds: torch.Tensor
    routed: torch.Tensor
    """The tokens routed to each expert, which are counted on the device."""
    tokens: int = 0
    """The tokens that every slot saw, which are counted on the host."""
    histogram: torch.Tensor | None = None
    channels: ChannelAccumulator | None = None
    first_seen: float = math.inf
    """When the site first saw a tensor. Results are sorted by this, as in the forward pass."""


class Tally:
    """Each unit has a tally of its own, so one can be read while the next unit runs."""

    def __init__(
        self, shards: Sequence[SiteShard], device: torch.device, *, histograms: bool
    ) -> None:
        sizes = [len(shard.slots) for shard in shards]
        self._bounds = torch.empty(sum(sizes), 2, dtype=torch.float32, device=device)
        self._bounds[:, 0], self._bounds[:, 1] = torch.inf, -torch.inf
        self._routed = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.accumulators: dict[str, Accumulator] = {}
        start, tables = 0, (self._bounds.split(sizes), self._routed.split(sizes))
        for shard, bounds, routed in zip(shards, *tables, strict=True):
            rows = slice(start, start := start + len(shard.slots))
            self.accumulators[shard.site.name] = Accumulator(shard, rows, bounds, routed)
        self._counted = [
            each
            for each in self.accumulators.values()
            if histograms and each.shard.site.pattern_type and not each.shard.mirrors
        ]
        heads = [len(accumulator.shard.slots) for accumulator in self._counted]
        self._histograms = self._routed.new_zeros(sum(heads), PATTERNS)
        for accumulator, histogram in zip(
            self._counted, self._histograms.split(heads), strict=True
        ):
            accumulator.histogram = histogram

    def start_reading(self) -> Callable[[], Statistics]:
        """Queues the copies to the host. Any thread may call the result, which waits for them."""
        bounds, routed = to_host(self._bounds), to_host(self._routed.long())
        with_channels = {name: a.channels for name, a in self.accumulators.items() if a.channels}
        tokens = {name: routed[self.accumulators[name].rows] for name in with_channels}
        channels = read_channels(with_channels, tokens)
        for accumulator in self.accumulators.values():
            accumulator.channels = None  # The next unit takes over their memory.
        copied = None
        if self._bounds.is_cuda:
            copied = torch.cuda.Event(blocking=True)
            copied.record()

        def read() -> Statistics:
            if copied:
                copied.synchronize()
            return self._statistics(bounds, routed, channels)

        return read

    def _statistics(
        self, bounds: NDArray[np.float32], routed: NDArray[np.int64], channels: dict[str, Channels]
    ) -> Statistics:
        histograms, no_histogram = self._read_histograms(), Histogram.empty()
        lows, highs = bounds.T + 0  # This turns -0.0 into 0.0.
        statistics: Statistics = {}
        for each in sorted(self.accumulators.values(), key=lambda each: each.first_seen):
            shard, site = each.shard, each.shard.site
            if shard.mirrors in statistics:
                statistics[site.name] = replace(statistics[shard.mirrors], site=site, channels=None)
                continue
            tokens = (each.tokens + routed[each.rows]) * shard.counts_tokens
            statistics[site.name] = Observation(
                site,
                shard.in_all_slots(lows[each.rows], np.inf),
                shard.in_all_slots(highs[each.rows], -np.inf),
                shard.in_all_slots(tokens, 0),
                histograms.get(site.name, no_histogram),
                channels.get(site.name),
            )
        return statistics

    def _read_histograms(self) -> dict[str, Histogram]:
        if not self._counted:
            return {}
        # The histograms are compacted on the device, as about one pattern in fifteen occurs.
        flat = self._histograms.flatten()
        occupied = flat.nonzero().flatten()
        bins, counts = occupied.int().cpu().numpy(), flat[occupied].cpu().numpy()
        histograms, first_row = {}, 0
        for accumulator in self._counted:
            own_slots = accumulator.shard.slots
            edges = np.array([first_row, first_row + len(own_slots)], np.int32) * PATTERNS
            part = slice(*bins.searchsorted(edges))
            histograms[accumulator.shard.site.name] = Histogram(
                bins[part] + (own_slots.start - first_row) * PATTERNS, counts[part].astype(np.int64)
            )
            first_row += len(own_slots)
        return histograms
