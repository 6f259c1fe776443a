"""Reads CSV and TSV. The header is the first line that names a known column."""

import csv
import operator
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, dropwhile, islice, product
from typing import Any

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.readers.row import Row
from quantcal_worker.dataset.readers.text_file import TextFile, check_encoding
from quantcal_worker.dataset.row_formats import (
    has_required_columns,
    is_column_used,
    missing_columns_message,
    normalize_name,
)

_TITLE_LINES = 20
_NAME = re.compile(r'\w+|"[^"]*"')
_NO_DELIMITER = "\x1f"
"""In a table of one column a comma is text, which spreadsheets that use semicolons leave bare."""
_DELIMITERS = "\t,;|"


def begins_with_header(text: str) -> bool:
    line = re.split(r"[\r\n]", text, maxsplit=1)[0]
    cells = re.split(r"[,;\t]", line)
    # Prose has commas too, but it has spaces between them.
    are_names = "\t" in line or all(map(_NAME.fullmatch, cells))
    names = [cell.strip('"') for cell in cells]
    return len(cells) > 1 and are_names and has_required_columns(names, None)


def rows(file: TextFile, column: str | None) -> Iterator[Row]:
    csv.field_size_limit(limits.ROW_SIZE)
    lines = file.lines()
    top = list(islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    above, delimiter = _find_header(file.uri, top, column)
    spaced = f"{delimiter} " in top[above]
    reader = csv.reader(
        chain(top[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number, header = above + 1, None
    try:
        for cells in reader:
            if header is None:
                header, parse = cells, partial(_fields, _names(file.uri, cells, column), delimiter)
            # Files that were concatenated repeat their header.
            elif cells != header and any(cell.strip(" \t\n,;") for cell in cells):
                yield Row(file.uri, "line", number, cells, parse)
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise limits.refusal(
            f"{file.uri}, line {number}: the row is not valid CSV. A cell that begins with a quote "
            f"must end with one, and double those inside ({str(error).replace(_NO_DELIMITER, ',')})"
        ) from error


def _find_header(uri: str, top: list[str], column: str | None) -> tuple[int, str]:
    """Returns the number of lines above the header, and the delimiter that splits it."""
    for (above, line), delimiter in product(enumerate(top), _NO_DELIMITER + _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        is_title = len(cells) == 1 and begins_with_header("".join(top[above + 1 :]).lstrip())
        if has_required_columns(cells, column) and not is_title:
            return above, delimiter
    first = next(line for line in top if line.strip()).strip()
    names = [name.strip('" ') for name in re.split(f"[{_DELIMITERS}]", first)]
    raise limits.refusal(
        f"{uri}: the first line must name the columns: {missing_columns_message(names, column)}"
    )


def _names(uri: str, header: list[str], column: str | None) -> list[str]:
    """Drops empty names at the header's end, under which the rest of a split cell would be lost."""
    used = [normalize_name(name) for name in header if is_column_used(name, column)]
    if twice := next((name for name in used if used.count(name) > 1), None):
        raise limits.refusal(f"{uri} has two columns named `{twice}`: rename one")
    return list(dropwhile(operator.not_, reversed(header)))[::-1]


def _fields(header: list[str], delimiter: str, cells: list[str]) -> dict[str, Any]:
    if any(cells[len(header) :]) or len(cells) < len(header):
        raise ValueError(
            f"the row has {len(cells)} cells and the header {len(header)}: put quotes around a "
            "cell that holds the delimiter or a line break"
        )
    # Many tools write tabs and escape nothing, so that two stray quotes would join several rows.
    tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
    if delimiter == "\t" and len(tabs) > 1 and set(tabs) == {len(cells) - 1}:
        raise ValueError(
            f"a quote joins {len(tabs)} lines that each look like a whole row: save the table as "
            "JSON Lines, or quote its cells as in CSV"
        )
    return dict(zip(header, map(check_encoding, cells), strict=False))
