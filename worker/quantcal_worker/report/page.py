"""Renders the report as one HTML file, with no script and nothing to fetch."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantcal_worker.report import charts, formatting, search_charts
from quantcal_worker.report.contents import Report


def render(report: Report) -> str:
    return (
        _environment()
        .get_template("page.html")
        .render(report=report, charts=charts, search_charts=search_charts)
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("quantcal_worker.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= formatting.FILTERS
    return environment
