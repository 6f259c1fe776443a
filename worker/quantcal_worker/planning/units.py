"""Cuts the samples into batches and units. DP plays no part, so it cannot change a result."""

from collections.abc import Sequence

from quantcal_worker.packing import pack
from quantcal_worker.planning.plan import Unit

BATCHES_PER_UNIT = 4
"""Enough that reading a unit's result is cheap beside running it; few enough to lose."""

MAX_BATCH_SAMPLES = 256


def cut_into_units(lengths: Sequence[int], batch_tokens: int, searched: int) -> list[Unit]:
    """The first `searched` samples get units of their own, which alone keep histograms.

    A sample longer than `batch_tokens` is a batch of its own, which the engine runs in chunks.
    """
    units: list[Unit] = []
    for part, histograms in ((lengths[:searched], True), (lengths[searched:], False)):
        batches = pack(part, int, batch_tokens, most=MAX_BATCH_SAMPLES)
        for group in pack(batches, sum, batch_tokens * BATCHES_PER_UNIT):
            units.append(Unit(index=len(units), batches=group, histograms=histograms))
    return units
