"""Activation and KV scales, from the JSON artifacts. There are no default scales."""

from dataclasses import dataclass
from typing import Self

import torch

from quantcal_api.outcome import Cause
from quantcal_worker import fp8
from quantcal_worker.checkpoint.modules import cache_site
from quantcal_worker.errors import StageError
from quantcal_worker.statistics import names
from quantcal_worker.statistics.gaps import Peaks, largest
from quantcal_worker.statistics.names import split_expert
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage import Folder


@dataclass(frozen=True)
class Scales:
    peaks: Peaks
    tuned: dict[str, float]

    @classmethod
    def load(cls, folder: Folder) -> Self:
        ranges = Ranges.load(folder)
        return cls(ranges.peaks, ranges.tuned)

    def input_peak(self, site: str) -> float:
        """The largest magnitude that entered a module, one expert, or a layer's experts."""
        # AngelSlim lists single experts only when it is asked to.
        if site not in self.peaks and (expert := split_expert(site)):
            site = expert[0]
        return largest(self._peak(site))

    def of_cache(self, attention: str, side: str, *, per_head: bool) -> torch.Tensor:
        """[1], or [heads, 1, 1]. A searched scale wins."""
        scales = self._cache_scales(cache_site(attention, side), per_head)
        # Loaders divide by a scale, so that of a cache of zeros cannot be zero.
        exact = torch.tensor([scale or 1.0 for scale in scales], dtype=torch.float32)
        return exact.reshape(-1, 1, 1) if per_head else exact

    def _cache_scales(self, key: str, per_head: bool) -> list[float]:
        seen = self._peak(key)
        if isinstance(seen, list):
            heads = [self._cache_scale(key, head, peak) for head, peak in enumerate(seen)]
            return heads if per_head else [max(heads)]
        if per_head:
            raise StageError(Cause.COUNT_MISMATCH, f"{key} has one range, not one a head")
        return [self._cache_scale(key, None, seen)]

    def _cache_scale(self, key: str, head: int | None, peak: float) -> float:
        return self.tuned.get(names.tuned_scale_key(key, head), peak / fp8.LARGEST)

    def _peak(self, key: str) -> float | list[float]:
        if key not in self.peaks:
            raise StageError(Cause.COUNT_MISMATCH, f"the artifacts hold no range for {key}")
        return self.peaks[key]
