"""Numbers and snippets as the page writes them. Each is a filter in the templates."""

import math

import yaml


def number(value: float, digits: int = 3) -> str:
    """To this many significant digits, but whole numbers keep all of theirs."""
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


def size(length: float) -> str:
    for unit, each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if length >= each:
            return f"{number(length / each)} {unit}"
    return f"{length:.0f} B"


def seconds(value: float) -> str:
    return count(value) if value >= 10 or value == 0 else f"{value:.1f}"


def ignore_snippet(rules: list[str]) -> str:
    return yaml.safe_dump({"quantization": {"ignore": rules}}, width=math.inf).rstrip()
