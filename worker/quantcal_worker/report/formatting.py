"""Writes numbers and phrases for the page and the terminal. Most are filters in the templates."""

import math
from collections.abc import Callable

import yaml

from quantcal_api.spec import Search
from quantcal_worker.common.sizes import format_size
from quantcal_worker.plan.types import RowOrigin

ROW_ORIGINS: dict[RowOrigin, str] = {
    "own": "the rows of verification.dataset",
    "unused": "rows of the dataset that calibration did not use",
    "unused+built-in": "rows that calibration did not use and built-in, model-written text",
    "built-in": "built-in, model-written text",
    "held-back": "rows of the dataset that were held back from calibration",
    "calibration": "calibration's own rows",
    "random": "random tokens",
}


def number(value: float, digits: int = 3) -> str:
    """Rounds to this many significant digits, but keeps every digit before the point."""
    if value == 0:
        return "0"
    if not 1e-5 <= abs(value) < 1e9:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def count(value: float) -> str:
    return f"{value:,.0f}"


def percent(share: float, digits: int = 3) -> str:
    return f"{number(100 * share, digits)}%"


def change(share: float) -> str:
    return ("\N{MINUS SIGN}" if share < 0 else "+" if share else "") + percent(abs(share))


def seconds(value: float) -> str:
    return count(value) if value >= 10 or value == 0 else f"{value:.1f}"


def metric(name: str) -> str:
    """lm-eval puts the filter after a comma, and calls it `none` if there is none."""
    return name.removesuffix(",none").replace(",", ", ")


def search_snippet(search: Search) -> str:
    block = {"quantization": {"search": search.model_dump(exclude_none=True)}}
    return yaml.safe_dump(block, default_flow_style=None).rstrip()


FILTERS: dict[str, Callable[..., str]] = {
    "number": number,
    "grouped": count,
    "percent": percent,
    "change": change,
    "row_origin": ROW_ORIGINS.__getitem__,
    "size": format_size,
    "seconds": seconds,
    "metric": metric,
    "search_snippet": search_snippet,
}
