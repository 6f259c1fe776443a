"""Renders the report as one HTML file, with no script and nothing to fetch."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantcal_worker.common.sizes import format_size
from quantcal_worker.report import charts, formatting
from quantcal_worker.report.contents import Report


def render(report: Report) -> str:
    return _environment().get_template("page.html").render(report=report, charts=charts)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("quantcal_worker.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formatting.number,
        "grouped": formatting.count,
        "percent": formatting.percent,
        "change": formatting.change,
        "row_origin": formatting.ROW_ORIGINS.__getitem__,
        "size": format_size,
        "seconds": formatting.seconds,
        "ignore_snippet": formatting.ignore_snippet,
    }
    return environment
