"""Parquet. Rows are counted from the footer, and only the groups and columns in use are read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet

from quantcal_worker.dataset import forms, limits
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.files import DataFile

_BATCH_ROWS = 32
_REQUEST_BYTES = 4 * 2**20


def rows(file: DataFile, column: str | None) -> Iterator[Row]:
    cursor = _Cursor(file, column)
    before, parse = 0, cursor.fields
    for group, count in enumerate(cursor.counts):
        for index in range(count):
            yield Row(file.uri, "row", before + index + 1, (group, index), parse)
        before += count


class _Cursor:
    """Quick when rows are asked for in their order."""

    def __init__(self, file: DataFile, column: str | None) -> None:
        self._uri = file.uri
        with self._translated():
            self._file = pyarrow.parquet.ParquetFile(
                _Ranges(file), buffer_size=_REQUEST_BYTES, pre_buffer=False
            )
            names, footer = self._file.schema_arrow.names, self._file.metadata
            self.counts = [footer.row_group(each).num_rows for each in range(footer.num_row_groups)]
            if sum(self.counts) != footer.num_rows:
                raise ValueError("its row counts disagree")
        if not forms.suffice(names, column):
            raise limits.refusal(f"{file.uri}: {forms.lack(names, column)}")
        self._columns = [name for name in names if forms.needs(name, column)]
        self._group: int | None = None
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._start = self._end = 0

    def fields(self, position: tuple[int, int]) -> dict[str, Any]:
        group, index = position
        with self._translated():
            if group != self._group or index < self._start:
                self._open(group)
            while index >= self._end:
                self._batch = next(self._batches)
                self._start, self._end = self._end, self._end + len(self._batch)
            row = self._batch.slice(index - self._start, 1)
        if row.nbytes > limits.ROW_SIZE:
            raise ValueError(limits.ROW_TOO_LARGE)
        try:
            (fields,) = row.to_pylist(maps_as_pydicts="lossy")
        except (pyarrow.ArrowException, OverflowError, TypeError) as error:
            raise ValueError(f"cannot be read ({error})") from error
        return {name: _tidied(value, 1) for name, value in fields.items()}

    def _open(self, group: int) -> None:
        about = self._file.metadata.row_group(group)
        size = about.total_byte_size
        # Only if it matters: asking about a column of a damaged footer can abort the process.
        if size > limits.ROW_SIZE * about.num_rows > 0:
            size = sum(
                chunk.total_uncompressed_size
                for chunk in map(about.column, range(about.num_columns))
                if chunk.path_in_schema.partition(".")[0] in self._columns
            )
        if size > limits.ROW_SIZE * about.num_rows:
            place = f"{self._uri}, row {sum(self.counts[:group]) + 1} or one soon after"
            raise limits.refusal(f"{place}: {limits.ROW_TOO_LARGE}")
        count = max(1, min(_BATCH_ROWS, limits.ROW_SIZE * about.num_rows // max(size, 1)))
        self._batches = self._file.iter_batches(count, [group], self._columns, use_threads=False)
        self._group, self._start, self._end = group, 0, 0

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, StopIteration) as error:
            problem = " ".join(str(error).split()) or "it lacks rows"
            raise limits.refusal(f"{self._uri} cannot be read as Parquet: {problem}") from error


def _tidied(value: object, depth: int) -> object:
    """A struct has the fields of all rows, and holds null for those that this one lacks."""
    if depth > limits.NESTING:
        raise ValueError(limits.TOO_DEEP)
    match value:
        case dict():
            return {
                key: _tidied(item, depth + 1) for key, item in value.items() if item is not None
            }
        case [int(), *_]:
            return value
        case list():
            return [_tidied(item, depth + 1) for item in value]
        case bytes():
            return value.decode()
    return value


class _Ranges(io.RawIOBase):
    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._size = file.size()
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, end = self._at, self._size if size < 0 else min(self._at + size, self._size)
        if not 0 <= start < end:
            return b""
        self._at = end
        return bytes(self._file.read_range(start, end))
