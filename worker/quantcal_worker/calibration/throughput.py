"""Measures how far a calibration has come, how fast it runs, and how long it has left."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from quantcal_api.progress import Progress
from quantcal_worker.calibration.units import AnyUnit, samples_in

_RECENT_UNITS = 32
_FIRST_RATE_SECONDS = 10
"""A GPU's steps return before they have run, so a shorter time would overstate the rate."""


class ThroughputMeter:
    """Estimates the rate as that of one rank on recent units, times the ranks at work.

    Only the time spent on units counts, so the start of an engine never lowers the rate.
    """

    def __init__(
        self,
        samples: int,
        units: Sequence[AnyUnit],
        clock: Callable[[], float],
        on_tokens: Callable[[int], None],
    ) -> None:
        """`samples` counts the whole job's, and `units` are those still to run.

        `on_tokens` is called with each increase in the tokens done.
        """
        self._clock, self._on_tokens = clock, on_tokens
        self._tokens_done: Counter[int] = Counter()
        self._unfinished = {unit.index for unit in units}
        self._tokens_left = sum(unit.tokens for unit in units)
        self._started_at: dict[int, float] = {}
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT_UNITS)
        self._samples_done = samples - sum(map(samples_in, units))
        self.busy_seconds = 0.0
        """The time that all ranks together have spent on the units that they finished."""
        # This value is replaced and never changed, so that another thread can read it.
        self.progress = Progress(samples_done=self._samples_done)

    def start(self, unit: AnyUnit) -> None:
        self._started_at[unit.index] = self._clock()

    def advance(self, unit: AnyUnit, tokens: int) -> None:
        """Records the tokens that a running unit has done. Its samples count only at its end."""
        self._count_tokens(unit, tokens)
        seconds = self._clock() - self._started_at[unit.index]
        if self._recent:
            self._update(len(self._started_at), self._recent)
        elif seconds >= _FIRST_RATE_SECONDS:
            self._update(len(self._started_at), [(tokens, seconds)])

    def abandon(self, unit: AnyUnit) -> None:
        del self._started_at[unit.index]

    def finish(self, unit: AnyUnit) -> None:
        at_work = len(self._started_at)
        seconds = self._clock() - self._started_at.pop(unit.index)
        self._recent.append((unit.tokens, seconds))
        self.busy_seconds += seconds
        if unit.index not in self._unfinished:
            return  # The unit ran again, because its rank was lost while storing it.
        self._unfinished.remove(unit.index)
        self._samples_done += samples_in(unit)
        self._count_tokens(unit, unit.tokens)
        self._update(at_work, self._recent)

    def _update(self, at_work: int, runs: Iterable[tuple[int, float]]) -> None:
        tokens, seconds = map(sum, zip(*runs, strict=True))
        rate = at_work * tokens / max(seconds, 1e-6)
        self.progress = Progress(
            samples_done=self._samples_done,
            tokens_per_second=round(rate),
            seconds_left=math.ceil(self._tokens_left / rate),
        )

    def _count_tokens(self, unit: AnyUnit, tokens: int) -> None:
        """Counts new tokens. A unit that runs again counts only beyond its earlier attempt."""
        if (more := tokens - self._tokens_done[unit.index]) > 0:
            self._tokens_done[unit.index] = tokens
            self._tokens_left -= more
            self._on_tokens(more)
