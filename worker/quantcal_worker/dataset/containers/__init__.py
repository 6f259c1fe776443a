"""Reads the rows of a file. A container is one module, and one line of the tables here."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from quantcal_api.spec import Dataset, DatasetFormat
from quantcal_worker.dataset.containers import delimited, json_values, lines
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.containers.text_file import TextFile, damage_named
from quantcal_worker.dataset.files import DataFile
from quantcal_worker.dataset.limits import refusal

_TEXT_READERS: dict[DatasetFormat, Callable[[TextFile, str | None], Iterator[Row]]] = {
    "json": json_values.rows,
    "jsonl": lines.json_rows,
    "csv": partial(delimited.rows, delimiters=",;\t|"),
    "tsv": partial(delimited.rows, delimiters="\t,;|"),
    "text": lines.text_rows,
}
_EXTENSIONS: dict[str, DatasetFormat] = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("txt", "text"), "text"),
    "csv": "csv",
    "tsv": "tsv",
}
PACKED = ("gz", "gzip", "zst", "zstd")
_EXTENSION = re.compile(rf"\.(\w+?)(\.({'|'.join(PACKED)}))?$")
_JSON_START = re.compile(r'\s*(\[\s*\{?|\{)\s*"')


def format_by_name(name: str) -> DatasetFormat | None:
    found = _EXTENSION.search(name.lower())
    return _EXTENSIONS.get(found[1]) if found else None


def read_rows(file: DataFile, dataset: Dataset) -> Iterator[Row]:
    kind = dataset.format or format_by_name(file.uri)
    with damage_named(file.uri):
        # A Parquet file by name is not streamed at all: its rows may lie anywhere in it.
        chunks = iter(()) if kind == "parquet" else file.stream()
        first = next(chunks, b"")
        if kind == "parquet" or first.startswith(b"PAR1\x15"):
            from quantcal_worker.dataset.containers import parquet  # Slow to import.

            yield from parquet.rows(file, dataset.column)
        else:
            text = TextFile(file.uri, chain([first], chunks))
            yield from _TEXT_READERS[dataset.format or _settled(kind, text)](text, dataset.column)


def _settled(by_name: DatasetFormat | None, text: TextFile) -> DatasetFormat:
    is_json = _JSON_START.match(text.head)
    if by_name == "text" and is_json:
        raise refusal(
            f"{text.uri} is named as plain text, but begins as JSON: set `format` to json or text"
        )
    if by_name == "text" and delimited.has_header(text.head):
        raise refusal(
            f"{text.uri} is named as plain text, but begins as a table: set `format` to csv or text"
        )
    if is_json:
        return "json"
    if not by_name:
        formats = ", ".join(_TEXT_READERS)
        raise refusal(f"the name of {text.uri} does not tell its format: set `format` ({formats})")
    return by_name
