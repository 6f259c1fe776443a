"""Chooses each module's scheme from its estimated cost, and corrects that by measured rounds.

Choosing is a multiple-choice knapsack, which dynamic programming solves for every size at once.
"""

import math
from typing import Final

import numpy as np

from quantcal_worker.plan.types import Round, SearchRecord

MOST_ROUNDS: Final = 3
_STEPS: Final = 2**16
"""The sizes between the smallest checkpoint and the largest are counted in this many steps."""
_AIMS: Final = (0.95, 0.95, 0.85)
"""Each round aims at this share of the limit. The last has no later one to make up for a miss."""
_CHANCE: Final = 0.08
"""By this share of its loss a checkpoint may be unlucky, which is no sign of a floor."""
_WORTH_A_ROUND: Final = 0.03
"""A checkpoint that has passed is written again only to save this share of its size."""


class Frontier:
    """Holds the most accurate choice of schemes for every size."""

    def __init__(self, record: SearchRecord) -> None:
        self._record = record
        sizes = [[each.bytes for each in own.values()] for own in record.options.values()]
        self.least_bytes = record.other_bytes + sum(map(min, sizes))
        self.most_bytes = record.other_bytes + sum(map(max, sizes))
        self._step = max(1, math.ceil((self.most_bytes - self.least_bytes) / _STEPS))
        self._extra = [[math.ceil((n - min(own)) / self._step) for n in own] for own in sizes]
        self._estimates = np.zeros(sum(map(max, self._extra)) + 1)
        self._picks = []
        for extra, options in zip(self._extra, record.options.values(), strict=True):
            totals = np.full((len(extra), len(self._estimates)), np.inf)
            for total, steps, option in zip(totals, extra, options.values(), strict=True):
                total[steps:] = self._estimates[: len(total) - steps] + option.kl
            self._picks.append(totals.argmin(0).astype(np.int8))
            self._estimates = totals.min(0)

    def within_size(self, most: float) -> Round:
        if most >= self.most_bytes:
            return self._at(len(self._estimates) - 1)
        return self._at(max(0, int(most - self.least_bytes) // self._step))

    def within_estimate(self, most: float) -> Round:
        """Returns the smallest choice that is so accurate, or else the most accurate."""
        return self._at(int(np.argmax(self._estimates <= max(most, self._estimates[-1]))))

    def _at(self, steps: int) -> Round:
        schemes, size, estimate = {}, self._record.other_bytes, 0.0
        modules = zip(self._record.options.items(), self._extra, self._picks, strict=True)
        for (module, options), extra, picks in reversed(list(modules)):
            pick = int(picks[steps])
            scheme, option = list(options.items())[pick]
            steps, size, estimate = steps - extra[pick], size + option.bytes, estimate + option.kl
            if pick:
                schemes[module] = scheme
        return Round(schemes=dict(reversed(schemes.items())), bytes=size, estimate=estimate)


def first_round(record: SearchRecord, max_kl: float, max_bytes: int | None) -> Round:
    frontier = Frontier(record)
    if max_bytes:
        return frontier.within_size(max_bytes)
    return frontier.within_estimate(_AIMS[0] * max_kl)


def next_round(record: SearchRecord) -> Round | None:
    """Returns the checkpoint to try after those that were measured, or None if the last stands."""
    rounds, last = record.rounds, record.rounds[-1]
    if len(rounds) == MOST_ROUNDS or (last.passed and len(rounds) > 1):
        return None
    if earlier := next((each for each in rounds[:-1] if each.passed), None):
        return earlier.replace(kl=None, overshoot=None, passed=None)
    if not last.passed and (last.overshoot or 0) <= 1:
        return None  # No limit explains this failure, so no larger scheme would mend it.
    found = Frontier(record).within_estimate(_estimate_for(_AIMS[len(rounds)], rounds))
    if last.passed:
        return found if found.bytes <= (1 - _WORTH_A_ROUND) * last.bytes else None
    return found if found.estimate < last.estimate else None


def _estimate_for(overshoot: float, rounds: list[Round]) -> float:
    """Two rounds also show the loss that no scheme removes, such as that of an FP8 KV cache."""
    estimate, found = rounds[-1].estimate, rounds[-1].overshoot or 0
    if not found:
        return math.inf
    if not estimate:
        return 0
    slope = found / estimate
    if len(rounds) > 1:
        earlier = rounds[-2]
        gain = (earlier.overshoot or 0) - found + _CHANCE * found
        slope = min(slope, gain / (earlier.estimate - estimate))
    # If larger schemes did not help, only the largest are left to try.
    return estimate + (overshoot - found) / slope if slope > 0 else 0
