"""Streams the rows of a JSON file: the items of an array, or values that follow each other.

The standard library's decoder finds where each row ends. ijson would refuse or alter rows that
Python's own `json.dump` writes, such as those with NaN or with half of an emoji.
"""

import json
import re
from collections.abc import Iterator

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.readers.lines import parse_json
from quantcal_worker.dataset.readers.row import Row
from quantcal_worker.dataset.readers.text_file import TextFile

_BLOCK = 2**18
_LONGEST_TOKEN = len("-Infinity")
_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")


def rows(file: TextFile, column: str | None) -> Iterator[Row]:
    number = 1
    try:
        for text in _row_texts(file):
            yield Row(file.uri, "row", number, text, parse_json)
            number += 1
    except json.JSONDecodeError as error:
        raise limits.refusal(
            f"{file.uri}, row {number}: the row is not valid JSON ({error.msg}). Only in JSON "
            "Lines, named .jsonl or with `format: jsonl`, can such a row be skipped"
        ) from error
    except (RecursionError, ValueError) as error:
        problem = limits.TOO_DEEP if isinstance(error, RecursionError) else error
        raise limits.refusal(f"{file.uri}, row {number}: {problem}") from error


def _row_texts(file: TextFile) -> Iterator[str]:
    is_array = file.head.lstrip().startswith("[")
    text, has_more, has_ended = file.read(len(file.head)), True, not is_array
    start = text.index("[") + 1 if is_array else 0
    while True:
        begin = separators.end() if (separators := _SEPARATORS.match(text, start)) else start
        if not has_ended and text.startswith("]", begin):
            start, has_ended = begin + 1, True
            continue
        if has_ended and begin == len(text) and not has_more:
            return
        if has_ended and begin < len(text) and is_array:
            raise ValueError("something follows the array of rows: save one array, or JSON Lines")
        end = _end_of_value(text, begin, has_more=has_more)
        if (end or len(text)) - start > limits.ROW_SIZE:
            raise ValueError(limits.ROW_TOO_LARGE)
        if end:
            yield text[begin:end]
            start = end
        else:
            more = file.read(max(_BLOCK, len(text) - start))
            text, start, has_more = text[start:] + more, 0, bool(more)


def _end_of_value(text: str, begin: int, *, has_more: bool) -> int | None:
    """Returns None if the value may go on in the part of the file that has not been read."""
    try:
        end = _DECODER.raw_decode(text, begin)[1]
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_TOKEN
        if is_cut and has_more:
            return None
        raise
    return None if has_more and len(text) - end <= _LONGEST_TOKEN else end
