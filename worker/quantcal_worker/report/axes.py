"""Places values on a plot, in percent of its sides, so that it stretches and its text does not."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

Tick = tuple[float, str]

_MOST_TICKS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: Sequence[tuple[float, str]]
    log: bool = False

    def at(self, value: float) -> float:
        """A value past either end, such as zero on a log scale, lies on that end."""
        scale: Callable[[float], float] = math.log if self.log else float
        inside = min(max(value, self.low), self.high)
        span = scale(self.high) - scale(self.low)
        return round(100 * (scale(inside) - scale(self.low)) / span, 2)

    def down(self, value: float) -> float:
        """Returns the distance from the top, which is how SVG counts."""
        return round(100 - self.at(value), 2)

    @property
    def ticks(self) -> list[Tick]:
        return [(self.at(value), label) for value, label in self.labels]


def linear(low: float, high: float, unit: str = "") -> Axis:
    step = _round_step((high - low or abs(high) or 1) / (_MOST_TICKS - 1))
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    values = [step * each for each in range(first, last + 1)]
    return Axis(values[0], values[-1], [(value, f"{value:g}{unit}") for value in values])


def decades(values: Iterable[float], unit: str = "") -> Axis:
    positive = [value for value in values if value > 0] or [1]
    first = math.floor(math.log10(min(positive)))
    last = max(math.ceil(math.log10(max(positive))), first + 1)
    powers = range(first, last + 1, math.ceil((last - first) / _MOST_TICKS))
    labels = [(10.0**power, _power_of_ten(power) + unit) for power in powers]
    return Axis(10.0**first, 10.0**last, labels, log=True)


def doublings(values: Sequence[float]) -> Axis:
    low, high = min(values) / 1.05, max(values) * 1.05
    powers = range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)
    marked = [2.0**power for power in powers[:: len(powers) // 7 + 1]]
    if len(marked) < 2:
        marked = sorted({min(values), max(values)})
    return Axis(low, high, [(value, f"{value:.3g}") for value in marked], log=True)


def slots(labels: Sequence[str], most: int = _MOST_TICKS) -> Axis:
    """Centres label i on the value i. Only round numbers are shown, and a word in last place."""
    step, last = max(1, round(_round_step(len(set(labels)) / most))), len(labels) - 1
    rounded = {label for label in labels if label.isdecimal() and int(label) % step == 0}
    shown = sorted(map(labels.index, rounded))
    if labels[last].isalpha():
        shown = [*(place for place in shown if last - place >= 0.6 * step), last]
    return Axis(-0.5, last + 0.5, [(place, labels[place]) for place in shown])


def _round_step(least: float) -> float:
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * each for each in (1, 2, 5, 10) if unit * each >= least * (1 - 1e-9))


def _power_of_ten(power: int) -> str:
    if power in range(3, 6):
        return f"{10 ** (power - 3)}k"
    return f"{10.0**power:g}" if abs(power) <= 3 else f"1e{power}"
