"""Lists and objects that a table holds as text."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from quantcal_worker.dataset import limits

_LONGEST_REPR = 2**20
"""Python's parser takes hundreds of bytes for each that it reads."""
_NUMPY_PRINT = re.compile(r"\A\[\s*\d+\s+\d|\}\s+\{'|': array\(\[")


def structure(value: object, name: str) -> Any:
    """The value itself, unless it is text: JSON, or the repr that pandas writes."""
    if isinstance(value, str):
        value = _parsed(value.strip(), name)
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


def _parsed(text: str, name: str) -> object:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    except ValueError as error:
        if text.startswith(("[", "{")) and len(text) <= _LONGEST_REPR:
            failures = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
            with suppress(*failures), warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        if _NUMPY_PRINT.search(text):
            raise ValueError(
                f"`{name}` holds an array as NumPy prints it, which may leave out values: save "
                "the table as Parquet or JSON Lines"
            ) from error
        raise ValueError(f"`{name}` holds text that is not valid JSON ({error})") from error
