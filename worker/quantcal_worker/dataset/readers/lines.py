"""Reads JSON Lines and plain text, in which each line that is not blank is a row."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.readers.row import Row
from quantcal_worker.dataset.readers.text_file import TextFile, check_encoding


def json_rows(file: TextFile, column: str | None) -> Iterator[Row]:
    return _rows(file, parse_json)


def text_rows(file: TextFile, column: str | None) -> Iterator[Row]:
    if column not in (None, "text"):
        raise limits.refusal(f"{file.uri} is plain text, which has no columns: remove `column`")
    return _rows(file, lambda line: {"text": check_encoding(line.removesuffix("\n"))})


def parse_json(text: str) -> dict[str, Any]:
    try:
        value = json.loads(check_encoding(text).rstrip(), strict=False)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')}: column {error.colno}"
        raise ValueError(f"the row is not valid JSON ({problem})") from error
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise ValueError("a row must be a JSON object or a string")
    return value


def _rows(file: TextFile, parse: Callable[[str], dict[str, Any]]) -> Iterator[Row]:
    for number, line in enumerate(file.lines(), 1):
        if line and not line.isspace():
            yield Row(file.uri, "line", number, line, parse)
