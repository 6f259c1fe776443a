"""The report as one HTML file, with no script and nothing to fetch. `charts` places the marks."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from quantcal_worker.report import charts, formats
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
        "number": formats.number,
        "grouped": formats.count,
        "percent": formats.percent,
        "change": formats.change,
        "size": formats.size,
        "seconds": formats.seconds,
        "ignore_snippet": formats.ignore_snippet,
    }
    return environment
