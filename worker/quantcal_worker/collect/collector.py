"""One rank's accumulators for every site. Their size is fixed when the engine starts."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch

from quantcal_worker.collect import torch_kernels
from quantcal_worker.statistics.observation import (
    PATTERNS,
    Histogram,
    Kind,
    Observation,
    Site,
    Statistics,
)


@dataclass(frozen=True)
class Share:
    """The part of a site that one tensor-parallel rank sees."""

    site: Site
    slots: range
    counts_tokens: bool = True
    """Where ranks see columns of the same tokens, only one of them counts."""


@dataclass
class _Meter:
    share: Share
    rows: slice
    """Its place in the table of bounds."""
    bounds: torch.Tensor
    histogram: torch.Tensor | None = None
    tokens: int = 0
    turn: float = math.inf
    """When it first saw a tensor. Results come in this order, which is the forward pass's."""


def kernels_for(device: torch.device) -> ModuleType:
    if device.type == "cpu":
        return torch_kernels
    from quantcal_worker.collect import triton_kernels

    return triton_kernels


class Collector:
    def __init__(self, shares: Iterable[Share], device: torch.device, kernels: ModuleType) -> None:
        shares = list(shares)
        self._kernels = kernels
        self._bounds = torch.empty(sum(len(share.slots) for share in shares), 2, device=device)
        self._histograms: torch.Tensor | None = None
        self._meters: dict[str, _Meter] = {}
        self._turns = itertools.count()
        start = 0
        for share in shares:
            rows = slice(start, start := start + len(share.slots))
            self._meters[share.site.name] = _Meter(share, rows, self._bounds[rows])
        self.begin(histograms=False)

    def begin(self, *, histograms: bool) -> None:
        """Forgets all that was seen, warm-up passes included."""
        self._bounds[:, 0], self._bounds[:, 1] = torch.inf, -torch.inf
        for meter in self._meters.values():
            meter.tokens, meter.histogram = 0, None
        self._histograms = None
        if histograms:
            heads = [len(meter.share.slots) for meter in self._caches()]
            self._histograms = self._bounds.new_zeros(sum(heads), PATTERNS, dtype=torch.int32)
            for meter, histogram in zip(self._caches(), self._histograms.split(heads), strict=True):
                meter.histogram = histogram

    def see_rows(self, name: str, values: torch.Tensor) -> None:
        meter = self._meter(name)
        rows = values.reshape(-1, values.shape[-1])
        meter.tokens += len(rows)
        if len(rows):
            self._kernels.observe_rows(rows, meter.bounds)

    def see_heads(self, name: str, values: torch.Tensor) -> None:
        meter = self._meter(name)
        heads = values.reshape(-1, len(meter.share.slots), meter.share.site.width)
        meter.tokens += len(heads)
        if len(heads):
            self._kernels.observe_heads(heads, meter.bounds, meter.histogram)

    def read(self) -> Statistics:
        """Waits for the device. Slots that belong to other ranks come back empty."""
        bounds = self._bounds.cpu().numpy() + 0  # A copy, in which -0.0 has become 0.0.
        histograms = self._read_histograms()
        statistics = {}
        for name, meter in sorted(self._meters.items(), key=lambda item: item[1].turn):
            site, mine = meter.share.site, meter.share.slots
            seen = Observation(
                site,
                low=np.full(site.slots, np.inf, np.float32),
                high=np.full(site.slots, -np.inf, np.float32),
                tokens=np.zeros(site.slots, np.int64),
                histogram=histograms.get(name, Histogram.empty()),
            )
            seen.low[mine], seen.high[mine] = bounds[meter.rows].T
            seen.tokens[mine] = meter.tokens * meter.share.counts_tokens
            statistics[name] = seen
        return statistics

    def _meter(self, name: str) -> _Meter:
        meter = self._meters[name]
        meter.turn = min(meter.turn, next(self._turns))
        return meter

    def _caches(self) -> list[_Meter]:
        return [meter for meter in self._meters.values() if meter.share.site.kind is Kind.KV]

    def _read_histograms(self) -> dict[str, Histogram]:
        if self._histograms is None:
            return {}
        # Compacted on the device: about one pattern in fifteen occurs.
        flat = self._histograms.flatten()
        occupied = flat.nonzero().flatten()
        bins, counts = occupied.int().cpu().numpy(), flat[occupied].cpu().numpy()
        histograms, first_row = {}, 0
        for meter in self._caches():
            mine = meter.share.slots
            edges = np.array([first_row, first_row + len(mine)], np.int32) * PATTERNS
            part = slice(*bins.searchsorted(edges))
            histograms[meter.share.site.name] = Histogram(
                bins[part] + (mine.start - first_row) * PATTERNS,
                counts[part].astype(np.int64),
            )
            first_row += len(mine)
        return histograms
