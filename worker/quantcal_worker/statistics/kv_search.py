"""Chooses FP8 scales for the KV cache from histograms.

A histogram of bit patterns is the whole distribution, so each candidate's error is exact.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from quantcal_api.schemes import QuantDType
from quantcal_api.spec import KvSearch
from quantcal_worker.common import fp8
from quantcal_worker.statistics.observation import Histogram, Observation, Site

_BASE_OF_ZEROS = 1e-8


@dataclass(frozen=True)
class Choice:
    multiplier: float
    scale: float


def search_per_tensor(observation: Observation, search: KvSearch) -> Choice:
    pooled = Histogram.empty()
    for head in range(observation.site.slots):
        pooled = pooled.merge(observation.histogram.of_slot(head))
    return _choose(
        pooled, observation.site, max(-observation.low.min(), observation.high.max()), search
    )


def search_per_head(observation: Observation, search: KvSearch) -> list[Choice]:
    return [
        _choose(observation.histogram.of_slot(head), observation.site, amax, search)
        for head, amax in enumerate(np.maximum(-observation.low, observation.high))
    ]


def multipliers(search: KvSearch) -> list[float]:
    if search.steps == 1:
        return [search.min_multiplier]
    low, high = math.log(search.min_multiplier), math.log(search.max_multiplier)
    return [math.exp(low + (high - low) * i / (search.steps - 1)) for i in range(search.steps)]


def base_scale(amax: np.float32) -> float:
    return 2 * float(amax) / QuantDType.FP8.max or _BASE_OF_ZEROS


def squared_errors(histogram: Histogram, site: Site, scales: list[float]) -> NDArray[np.float64]:
    """Returns each scale's squared error, summed over the values in one slot's histogram."""
    values, column = values_of(histogram, site), torch.tensor(scales)[:, None]
    squares = (values - fp8.quantize(values, column).float() * column).double().square()
    # NumPy sums in the same order whatever the thread count, so a near tie ends the same way.
    errors: NDArray[np.float64] = (squares.numpy() * histogram.counts).sum(axis=1)
    return errors


def values_of(histogram: Histogram, site: Site) -> torch.Tensor:
    patterns = torch.from_numpy(histogram.bins.astype(np.uint16))
    return patterns.view(getattr(torch, str(site.pattern_type))).float()


def _choose(histogram: Histogram, site: Site, amax: np.float32, search: KvSearch) -> Choice:
    base, candidates = base_scale(amax), multipliers(search)
    errors = squared_errors(histogram, site, [base * multiplier for multiplier in candidates])
    best = candidates[errors.argmin()]
    return Choice(best, base * best)
