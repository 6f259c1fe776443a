"""CSV and TSV. The header is the first line that names a known column, and sets the delimiter."""

import csv
import operator
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, dropwhile, islice
from typing import Any

from quantcal_worker.dataset import forms, limits
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.containers.text_file import TextFile, check_encoding

Layout = dict[str, Any]
"""Arguments of `csv.reader`."""

_TITLE_LINES = 20
_NAME = re.compile(r'\w+|"[^"]*"')
_BLANK = " \t\n,;"
_NO_DELIMITER = "\x1f"
"""With one column a comma is text: spreadsheets that part cells by semicolons leave it bare."""


def has_header(text: str) -> bool:
    line = text.partition("\n")[0]
    cells = re.split(r"[,;\t]", line)
    # Prose has commas too, but between them it has spaces.
    are_names = "\t" in line or all(map(_NAME.fullmatch, cells))
    return len(cells) > 1 and are_names and forms.suffice([c.strip('"') for c in cells], None)


def rows(file: TextFile, column: str | None, delimiters: str) -> Iterator[Row]:
    csv.field_size_limit(limits.ROW_SIZE)
    lines = file.lines()
    top = list(islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    above, layout = _find_header(file.uri, top, column, delimiters)
    number, header = above + 1, None
    try:
        for cells, length in _records(chain(top[above:], lines), layout):
            if header is None:
                header, parse = cells, partial(_fields, _names(file.uri, cells, column))
            # Files that were joined repeat their header.
            elif cells != header and any(cell.strip(_BLANK) for cell in cells):
                yield Row(file.uri, "line", number, cells, parse)
            number += length
    except csv.Error as error:
        raise limits.refusal(
            f"{file.uri}, line {number}: not valid CSV. A cell that begins with a quote must end "
            f"with one, and double those inside it ({str(error).replace(_NO_DELIMITER, ',')})"
        ) from error


def _records(lines: Iterator[str], layout: Layout) -> Iterator[tuple[list[str], int]]:
    """The cells of each, and how many lines it took.

    Many tools write tabs and quote nothing. So between tabs a quote is text if it is not closed
    as in CSV, or if it would join lines that are each a whole row.
    """
    again: deque[str] = deque()
    taken: list[str] = []
    tabs = None

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), strict=True, **layout))
            is_bare = len(taken) > 1 and all(line.count("\t") == tabs for line in taken)
        except StopIteration:
            return
        except csv.Error:
            if not (is_bare := taken[0].count("\t") == tabs):
                raise
        if is_bare:
            again.extendleft(reversed(taken[1:]))
            cells = taken[0].removesuffix("\n").split("\t")
        if tabs is None and layout["delimiter"] == "\t":
            tabs = len(cells) - 1
        yield cells, 1 if is_bare else len(taken)


def _names(uri: str, header: list[str], column: str | None) -> list[str]:
    """Without the empty ones at the end, under which the rest of a cut cell would be lost."""
    needed = [forms.plain(name) for name in header if forms.needs(name, column)]
    if twice := next((name for name in needed if needed.count(name) > 1), None):
        raise limits.refusal(f"{uri} has two columns named `{twice}`: rename one")
    return list(dropwhile(operator.not_, reversed(header)))[::-1]


def _find_header(
    uri: str, top: list[str], column: str | None, delimiters: str
) -> tuple[int, Layout]:
    for above, line in enumerate(top):
        for delimiter in (_NO_DELIMITER, *delimiters):
            layout: Layout = {"delimiter": delimiter, "skipinitialspace": True}
            cells = next(csv.reader([line], **layout), [])
            is_title = len(cells) == 1 and has_header("".join(top[above + 1 :]).lstrip())
            if forms.suffice(cells, column) and not is_title:
                return above, layout | {"skipinitialspace": f"{delimiter} " in line}
    first = next(line for line in top if line.strip()).strip()
    names = [name.strip('" ') for name in re.split(f"[{delimiters}]", first)]
    raise limits.refusal(
        f"{uri}: the first line must name the columns. {forms.lack(names, column)}"
    )


def _fields(header: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(header) :]) or len(cells) < len(header):
        raise ValueError(
            f"the row has {len(cells)} cells and the header {len(header)}: put quotes around a "
            "cell that holds the delimiter or a line break"
        )
    return dict(zip(header, map(check_encoding, cells), strict=False))
