"""CSV and TSV. The header is the first line that names a known column, and sets the delimiter."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from quantcal_worker.dataset import forms, limits
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.containers.text_file import TextFile, check_encoding

_TITLE_LINES = 20
_BLANK = " \t\n,;"
_NO_DELIMITER = "\x1f"
"""With one column a comma is text: spreadsheets that part cells by semicolons leave it bare."""


def has_header(text: str) -> bool:
    cells = re.split(r"[,;\t]", text.partition("\n")[0])
    return len(cells) > 1 and forms.suffice(cells, None) and all(map(str.isidentifier, cells))


def rows(file: TextFile, column: str | None, delimiters: str) -> Iterator[Row]:
    csv.field_size_limit(limits.ROW_SIZE)
    lines = file.lines()
    top = list(islice(lines, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    above, layout = _find_header(file.uri, top, column, delimiters)
    reader = csv.reader(chain(top[above:], lines), strict=True, **layout)
    number = above + 1
    try:
        header = next(reader)
        names = [forms.plain(name) for name in header if forms.needs(name, column)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise limits.refusal(f"{file.uri} has two columns named `{twice}`: rename one")
        parse = partial(_fields, header)
        number = above + reader.line_num + 1
        for cells in reader:
            # Files that were joined repeat their header.
            if cells != header and any(cell.strip(_BLANK) for cell in cells):
                yield Row(file.uri, "line", number, cells, parse)
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise limits.refusal(
            f"{file.uri}, line {number}: not valid CSV ({error}). A cell that begins with a "
            "quote must end with one, and double those inside it"
        ) from error


def _find_header(
    uri: str, top: list[str], column: str | None, delimiters: str
) -> tuple[int, dict[str, Any]]:
    for above, line in enumerate(top):
        for delimiter in (_NO_DELIMITER, *delimiters):
            layout: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
            cells = next(csv.reader([line], **layout), [])
            if forms.suffice(cells, column):
                return above, layout | {"skipinitialspace": f"{delimiter} " in line}
    first = next(line for line in top if line.strip()).strip()
    names = [name.strip('" ') for name in re.split(f"[{delimiters}]", first)]
    raise limits.refusal(
        f"{uri}: the first line must name the columns. {forms.lack(names, column)}"
    )


def _fields(header: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        raise ValueError(
            f"the row has {len(cells)} cells and the header {len(header)}: put quotes around a "
            "cell that holds the delimiter or a line break"
        )
    return dict(zip(header, map(check_encoding, cells), strict=False))
