"""Defines what calibration observed at each site of the model, and how two observations merge.

Except for the channels, every merge is a minimum, a maximum or a sum of integers, so neither order
nor grouping matters. The same merge joins the ranks of a replica and the units of a job.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quantcal_worker.statistics.channels import Channels

PATTERNS = 2**16
"""The number of bit patterns that a 16-bit float has."""


class Kind(StrEnum):
    LINEAR = "linear"
    """The input of a linear module, in one slot."""
    KV = "kv"
    """Keys or values as they enter attention, with a slot for each head."""
    EXPERTS = "experts"
    """The input of one of the routed experts' matmuls, with a slot for each expert."""


@dataclass(frozen=True)
class Site:
    """A place in the model that is observed. Its statistics are kept for each of its slots."""

    name: str
    """The site's key in the artifacts, after a prefix if the site is in the draft model."""
    kind: Kind
    slots: int = 1
    width: int = 0
    """For KV, the values that one token gives one head."""
    pattern_type: str | None = None
    """The 16-bit type whose patterns are counted, if the scale search covers this site."""
    per_token: int = 1
    """How often the site sees each token. For experts, this counts all slots together."""


@dataclass(frozen=True)
class Histogram:
    """How often each bit pattern occurred in each slot. Patterns that never did are left out."""

    bins: NDArray[np.int32]
    """The occupied bins in ascending order, each as slot * PATTERNS + pattern."""
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(0, np.int32), np.empty(0, np.int64))

    def merge(self, other: "Histogram") -> "Histogram":
        if not len(self.bins) or not len(other.bins):
            return self if len(self.bins) else other
        bins = np.concatenate([self.bins, other.bins])
        order = bins.argsort(kind="stable")  # This takes linear time on two sorted runs.
        bins = bins[order]
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        counts = np.add.reduceat(np.concatenate([self.counts, other.counts])[order], starts)
        return Histogram(bins[starts], counts)

    def of_slot(self, slot: int) -> "Histogram":
        start, end = self.bins.searchsorted([slot * PATTERNS, (slot + 1) * PATTERNS])
        return Histogram(self.bins[start:end] - slot * PATTERNS, self.counts[start:end])


@dataclass(frozen=True)
class Observation:
    site: Site
    low: NDArray[np.float32]
    """Each slot's minimum. A slot that saw nothing holds +inf here and -inf in `high`."""
    high: NDArray[np.float32]
    tokens: NDArray[np.int64]
    histogram: Histogram
    channels: Channels | None = None

    def merge(self, other: "Observation") -> "Observation":
        mine, theirs = self.channels, other.channels
        return replace(
            self,
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            tokens=self.tokens + other.tokens,
            histogram=self.histogram.merge(other.histogram),
            channels=mine.merge(theirs) if mine and theirs else mine or theirs,
        )


Statistics = dict[str, Observation]
"""The observations by site name, in the model's order."""


def merge(first: Statistics, second: Statistics) -> Statistics:
    return first | {
        name: first[name].merge(other) if name in first else other for name, other in second.items()
    }


AmaxBySite = dict[str, float | list[float]]
"""Each site's largest magnitude, or each head's."""


def largest(value: float | list[float]) -> float:
    """Returns a site's largest magnitude, over all its heads if it has one for each."""
    return max(value) if isinstance(value, list) else value
