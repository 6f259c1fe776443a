"""Lays out the chart of size against KL, and the map of the schemes by layer."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantcal_api.schemes import PRESETS
from quantcal_worker.common.sizes import format_size
from quantcal_worker.model.names import layer_of, natural_order, pattern_of
from quantcal_worker.report import axes, formatting
from quantcal_worker.report.axes import Axis
from quantcal_worker.report.charts import Mark
from quantcal_worker.report.search import SearchFigures


@dataclass(frozen=True)
class FrontierChart:
    x: Axis
    y: Axis
    unit: str
    line: str
    marks: list[Mark]


@dataclass(frozen=True)
class SchemeMap:
    x: Axis
    width: float
    """The width of one layer's cell."""
    rows: dict[str, list[Mark]]
    """The cells of each sort of module."""
    legend: dict[str, str]
    """The class that colours each scheme."""


def frontier_chart(search: SearchFigures, max_kl: float | None) -> FrontierChart:
    points = [*search.frontier, *search.rounds]
    sizes = [point.bytes for point in points]
    unit = format_size(max(sizes)).split()[1]
    scale = 1024 ** ("KMG".index(unit[0]) + 1)
    x = axes.linear(min(sizes) / scale, max(sizes) / scale)
    highest = max(point.kl or 0 for point in points)
    # A limit far above the curve would flatten it.
    y = axes.linear(0, max(highest, max_kl) if max_kl and max_kl < 2 * highest else highest)
    line = " ".join(f"{x.at(p.bytes / scale):g},{y.down(p.kl or 0):g}" for p in search.frontier)
    marks = [
        Mark(
            x.at(point.bytes / scale),
            y.down(point.kl),
            f"Round {number}: {format_size(point.bytes)}, KL {formatting.number(point.kl)}",
            "chosen" if number == len(search.rounds) else "tried",
        )
        for number, point in enumerate(search.rounds, 1)
        if point.kl is not None
    ]
    return FrontierChart(x, y, unit, line, marks)


def scheme_map(schemes: Mapping[str, str]) -> SchemeMap:
    layers = sorted(set(map(layer_of, schemes)), key=natural_order)
    x = axes.slots([layer.rpartition(".")[2] for layer in layers], most=10)
    by_bits = sorted(set(schemes.values()), key=lambda name: (_bits(name), name))
    legend = {name: f"s{min(number, 4)}" for number, name in enumerate(by_bits)}
    rows: dict[str, list[Mark]] = {}
    for name, scheme in schemes.items():
        left = x.at(layers.index(layer_of(name)) - 0.5)
        cell = Mark(left, 0, f"{name}: {scheme}", legend[scheme])
        rows.setdefault(pattern_of(name), []).append(cell)
    return SchemeMap(x, round(100 / len(layers), 2), rows, legend)


def _bits(scheme: str) -> int:
    return PRESETS[scheme].scheme.weights.dtype.num_bits if scheme in PRESETS else 16
