"""Lays out the page's charts as plain values: where each mark lies, and what its tooltip says.

No markup is made here. The templates draw these, and escape every name.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from quantcal_worker.model.names import is_attention, layer_number
from quantcal_worker.report import axes, formatting
from quantcal_worker.report.axes import Axis
from quantcal_worker.report.calibration import Layer
from quantcal_worker.report.kv_errors import KvCurve, KvErrors
from quantcal_worker.verification.evaluations.block_errors import BlockError

SHADES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
"""Where the heat map's shade changes, in multiples of a layer's even share."""


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    tip: str
    kind: str = ""


@dataclass(frozen=True)
class RangePanel:
    module: str
    largest: float
    x: Axis
    y: Axis
    line: str
    marks: list[Mark]


@dataclass(frozen=True)
class HeatRow:
    label: str
    cells: list[tuple[int, int]]
    """Each expert's tokens and shade."""


@dataclass(frozen=True)
class HeatMap:
    x: Axis
    y: Axis
    experts: int
    rows: list[HeatRow]
    starved: list[Mark]
    """The starved experts, those with the fewest tokens first."""


@dataclass(frozen=True)
class KvPanel:
    side: str
    x: Axis
    y: Axis
    lines: list[tuple[str, str]]
    """Each tensor's points and tooltip."""
    middle: str
    marks: list[Mark]
    choices: list[Mark]
    """A bar for each multiplier, whose height shows how often the search chose it."""
    unsearched_error: float
    chosen_error: float | None


@dataclass(frozen=True)
class BlockChart:
    x: Axis
    y: Axis
    bars: list[Mark]


def range_panels(layers: Sequence[Layer]) -> list[RangePanel]:
    """Returns a panel for each kind of module. All have the same axes, so that they compare."""
    modules = Counter(module for layer in layers for module in layer.peaks)
    if not modules:
        return []
    x = axes.slots([_tick(layer) for layer in layers])
    y = axes.decades(peak for layer in layers for peak in layer.peaks.values())
    panels = []
    # Modules that few layers have come last.
    for module in sorted(modules, key=lambda module: 2 * modules[module] < len(layers)):
        seen = [
            (i, each, each.peaks[module]) for i, each in enumerate(layers) if module in each.peaks
        ]
        marks = [
            Mark(x.at(i), y.down(peak), f"{_name(layer)}: {formatting.number(peak)}", _kind(layer))
            for i, layer, peak in seen
        ]
        line = _points((mark.x, mark.y) for mark in marks if mark.kind != "draft")
        panels.append(RangePanel(module, max(peak for *_, peak in seen), x, y, line, marks))
    return panels


def heat_map(layers: Sequence[Layer], fewer_than: int) -> HeatMap:
    routed = [layer for layer in layers if layer.expert_tokens]
    experts = max(len(layer.expert_tokens) for layer in routed)
    x = axes.slots([str(expert) for expert in range(experts)], most=8)
    y = axes.slots([_tick(layer) for layer in routed], most=9)
    rows, starved = [], []
    for row, layer in enumerate(routed):
        even = fmean(layer.expert_tokens) or 1
        cells = [(tokens, bisect_right(SHADES, tokens / even)) for tokens in layer.expert_tokens]
        rows.append(HeatRow(_name(layer), cells))
        starved += [
            (tokens, row, expert)
            for expert, tokens in enumerate(layer.expert_tokens)
            if tokens < fewer_than
        ]
    marks = [
        Mark(
            x.at(expert),
            y.at(row),
            f"{rows[row].label}, expert {expert} ({tokens})",
            "scarce" if tokens else "unrouted",
        )
        for tokens, row, expert in sorted(starved)
    ]
    return HeatMap(x, y, experts, rows, marks)


def kv_panels(kv: KvErrors) -> list[KvPanel]:
    x = axes.doublings([*kv.multipliers, *(each for curve in kv.curves for each in curve.chosen)])
    errors = [100 * error for curve in kv.curves for error in curve.errors]
    errors += [100 * c.chosen_error for c in kv.curves if c.chosen_error and not kv.per_head]
    low, high = min(errors), max(errors)
    # Clipping can cost orders of magnitude, where rounding varies by a few percent.
    y = axes.decades(errors, "%") if high > 10 * low > 0 else axes.linear(low, high, "%")
    sides = {side: [curve for curve in kv.curves if curve.side == side] for side in "kv"}
    return [_kv_panel(kv, curves, x, y) for curves in sides.values() if curves]


def block_chart(blocks: Sequence[BlockError]) -> BlockChart:
    numbers = [layer_number(block.name) for block in blocks]
    x = axes.slots(["" if number is None else str(number) for number in numbers])
    y = axes.linear(0, 100 * max(block.share for block in blocks), "%")
    bars = [
        Mark(
            x.at(i),
            y.down(100 * block.share),
            f"{block.name}: {formatting.percent(block.share)}",
            block_kind(block.name),
        )
        for i, block in enumerate(blocks)
    ]
    return BlockChart(x, y, bars)


def block_kind(name: str) -> str:
    return "attention" if is_attention(name) else "mlp"


def _kv_panel(kv: KvErrors, curves: list[KvCurve], x: Axis, y: Axis) -> KvPanel:
    def line(errors: Iterable[float]) -> str:
        pairs = zip(kv.multipliers, errors, strict=True)
        return _points((x.at(multiplier), y.down(100 * error)) for multiplier, error in pairs)

    searched = [(each, each.chosen_error) for each in curves if each.chosen_error is not None]
    marks = [
        Mark(
            x.at(curve.chosen[0]),
            y.down(100 * error),
            f"{curve.site}: {formatting.percent(error)} at {curve.chosen[0]:.3g}",
        )
        for curve, error in searched
        # Heads choose apart, so their choices lie on no tensor's curve.
        if not kv.per_head
    ]
    times = Counter(multiplier for curve in curves for multiplier in curve.chosen)
    choices = [
        Mark(x.at(each), round(100 - 100 * n / max(times.values())), f"{each:.3g}: chosen for {n}")
        for each, n in sorted(times.items())
    ]
    return KvPanel(
        curves[0].side,
        x,
        y,
        [(line(curve.errors), curve.site) for curve in curves],
        line(map(median, zip(*(curve.errors for curve in curves), strict=True))),
        marks,
        choices,
        fmean(curve.unsearched_error for curve in curves),
        fmean(error for _, error in searched) if searched else None,
    )


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _tick(layer: Layer) -> str:
    return "MTP" if layer.draft else str(layer.number)


def _name(layer: Layer) -> str:
    return f"{'MTP layer' if layer.draft else 'Layer'} {layer.number}"


def _kind(layer: Layer) -> str:
    return "draft" if layer.draft else "main"
