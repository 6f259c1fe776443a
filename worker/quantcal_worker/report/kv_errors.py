"""Computes the KV cache's error at each multiplier of its scale, as `kv_search` does."""

from typing import Literal

import numpy as np

from quantcal_api.base import ApiModel
from quantcal_api.spec import KvSearch
from quantcal_worker.model.names import module_key
from quantcal_worker.statistics import kv_search
from quantcal_worker.statistics.observation import PATTERNS, Histogram, Observation, Statistics

# A search may try a thousand multipliers, and more than these would not show in a picture.
MOST_POINTS = 64

_UNSEARCHED = 0.5  # amax / 448, as a multiple of the base scale.
_SIGN = PATTERNS // 2


class KvCurve(ApiModel):
    """Each error is the root of the squared error over the tensor's own sum of squares."""

    site: str
    side: Literal["k", "v"]
    errors: list[float]
    """The error at each multiplier. Where each head has a scale, all take the same multiplier."""
    unsearched_error: float
    """The error with a scale of amax / 448."""
    chosen: list[float]
    """The stored multiplier, or each head's. Empty if there was no search."""
    chosen_error: float | None


class KvErrors(ApiModel):
    per_head: bool
    multipliers: list[float]
    curves: list[KvCurve]


def kv_errors(
    statistics: Statistics, search: KvSearch, chosen: dict[str, list[float]], *, per_head: bool
) -> KvErrors | None:
    multipliers = kv_search.multipliers(search.replace(steps=min(search.steps, MOST_POINTS)))
    curves = [
        curve
        for site, seen in statistics.items()
        if len(seen.histogram.bins)
        and (curve := _curve(seen, multipliers, chosen.get(module_key(site), []), per_head))
    ]
    return KvErrors(per_head=per_head, multipliers=multipliers, curves=curves) if curves else None


def _curve(
    seen: Observation, multipliers: list[float], chosen: list[float], per_head: bool
) -> KvCurve | None:
    bins, peaks = seen.histogram.bins, np.maximum(-seen.low, seen.high)
    # The error does not depend on the sign, so counting magnitudes halves the work.
    bins = bins & ~_SIGN if per_head else bins % _SIGN
    bins, places = np.unique(bins, return_inverse=True)
    magnitudes = Histogram(bins, np.bincount(places, seen.histogram.counts).astype(np.int64))

    errors, sum_of_squares = np.zeros(len(multipliers) + 2), 0.0
    for slot, amax in enumerate(peaks if per_head else [peaks.max()]):
        histogram, base = magnitudes.of_slot(slot), kv_search.base_scale(amax)
        tried = [*multipliers, _UNSEARCHED, chosen[slot] if chosen else _UNSEARCHED]
        errors += kv_search.squared_errors(histogram, seen.site, [base * each for each in tried])
        squares = kv_search.values_of(histogram, seen.site).double().square().numpy()
        sum_of_squares += float((squares * histogram.counts).sum())
    if not sum_of_squares:
        return None
    *curve, unsearched, at_choice = (
        float(f"{each:.5g}") for each in np.sqrt(errors / sum_of_squares)
    )
    return KvCurve(
        site=seen.site.name,
        side="k" if seen.site.name.endswith(".k_cache") else "v",
        errors=curve,
        unsearched_error=unsearched,
        chosen=chosen,
        chosen_error=at_choice if chosen else None,
    )
