"""Parses the lists and objects that a table's cell holds as text."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from quantcal_worker.dataset import limits

_LONGEST_REPR = 2**20
"""Python's parser takes hundreds of bytes for each that it reads."""


def parse_cell(value: object, name: str) -> Any:
    """Returns a field as lists and objects. Text is parsed as JSON or as the repr of pandas."""
    if isinstance(value, str):
        value = _parse_text(value.strip(), name)
    level = [value]
    for _ in range(limits.NESTING):
        level = [
            item
            for each in level
            if isinstance(each, dict | list)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return value
    raise ValueError(limits.TOO_DEEP)


def _parse_text(text: str, name: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    if text.startswith(("[", "{")) and len(text) <= _LONGEST_REPR:
        failures = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*failures), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    raise ValueError(
        f"`{name}` holds text that is not valid JSON, nor a Python literal of up to 1 MiB. If it "
        "is an array as NumPy prints it, save the table as Parquet or JSON Lines"
    )
