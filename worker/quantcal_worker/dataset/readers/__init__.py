"""Reads the rows of one file. Start at `read_rows`, which chooses a reader by the file's format."""

import re
from collections.abc import Callable, Iterator

from quantcal_api.spec import Dataset, DatasetFormat
from quantcal_worker.dataset.files import DataFile, format_by_name
from quantcal_worker.dataset.limits import refusal
from quantcal_worker.dataset.readers import delimited, json_values, lines
from quantcal_worker.dataset.readers.row import Row
from quantcal_worker.dataset.readers.text_file import TextFile, reporting_damage

_TEXT_READERS: dict[DatasetFormat, Callable[[TextFile, str | None], Iterator[Row]]] = {
    "json": json_values.rows,
    "jsonl": lines.json_rows,
    "csv": delimited.rows,
    "tsv": delimited.rows,
    "text": lines.text_rows,
}
_LIKE_JSON = re.compile(r'\s*(\[\s*\{?|\{)\s*"')
_LIKE_MULTILINE_JSON = re.compile(r"\s*(\[|\{[\r\n])")


def read_rows(file: DataFile, dataset: Dataset, *, with_images: bool = False) -> Iterator[Row]:
    """Without `with_images`, a Parquet column of images is not fetched, and its values are True."""
    file_format = dataset.format or format_by_name(file.uri)
    if not file_format:
        formats = ", ".join([*_TEXT_READERS, "parquet"])
        raise refusal(f"the name of {file.uri} does not tell its format: set `format` ({formats})")
    with reporting_damage(file.uri):
        if file_format == "parquet":
            from quantcal_worker.dataset.readers import parquet  # Slow to import.

            yield from parquet.rows(file, dataset.column, with_images=with_images)
        else:
            text = TextFile(file)
            if not dataset.format:
                _refuse_if_misnamed(text, file_format)
            yield from _TEXT_READERS[file_format](text, dataset.column)


def _refuse_if_misnamed(file: TextFile, named: DatasetFormat) -> None:
    """Refuses a file of another format, whose lines might otherwise pass for rows."""
    if named == "text" and _LIKE_JSON.match(file.head):
        problem = "plain text, but begins as JSON: set `format` to json or text"
    elif named == "text" and delimited.begins_with_header(file.head):
        problem = "plain text, but begins as a table: set `format` to csv or text"
    elif named == "jsonl" and _LIKE_MULTILINE_JSON.match(file.head):
        problem = "JSON Lines, but begins as an array or indented JSON: set `format` to json"
    else:
        return
    raise refusal(f"{file.uri} is named as {problem}")
