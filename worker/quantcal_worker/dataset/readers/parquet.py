"""Reads Parquet. The footer counts the rows, and only the groups and columns in use are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow
import pyarrow.parquet
from fsspec.spec import AbstractBufferedFile

from quantcal_worker.dataset import limits, row_formats
from quantcal_worker.dataset.files import DataFile
from quantcal_worker.dataset.readers.row import Row

_BATCH_ROWS = 32
_REQUEST_BYTES = 4 * 2**20


def rows(file: DataFile, column: str | None, *, with_images: bool) -> Iterator[Row]:
    cursor = _Cursor(file, column, with_images)
    before, parse = 0, cursor.fields
    for group, count in enumerate(cursor.counts):
        for index in range(count):
            yield Row(file.uri, "row", before + index + 1, (group, index), parse)
        before += count


class _Cursor:
    """Reads rows by their position, which is quick when they are asked for in order."""

    def __init__(self, file: DataFile, column: str | None, with_images: bool) -> None:
        self._uri = file.uri
        with self._reporting_errors():
            self._file = pyarrow.parquet.ParquetFile(
                _RangeFile(file), buffer_size=_REQUEST_BYTES, pre_buffer=False
            )
            names, footer = self._file.schema_arrow.names, self._file.metadata
            self.counts = [footer.row_group(each).num_rows for each in range(footer.num_row_groups)]
            if sum(self.counts) != footer.num_rows:
                raise ValueError("its row counts disagree")
        if not row_formats.has_required_columns(names, column):
            raise limits.refusal(
                f"{file.uri}: {row_formats.missing_columns_message(names, column)}"
            )
        self._columns = [name for name in names if row_formats.is_column_used(name, column)]
        images = [n for n in names if row_formats.is_image_column(n) and n not in self._columns]
        self._columns += images if with_images else []
        self._unread = dict.fromkeys([] if with_images else images, True)
        self._group: int | None = None
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = None
        self._start = self._end = 0

    def fields(self, position: tuple[int, int]) -> dict[str, Any]:
        group, index = position
        with self._reporting_errors():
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
            raise ValueError(f"the row cannot be read ({error})") from error
        return self._unread | {name: _without_nulls(each, 1, name) for name, each in fields.items()}

    def _open(self, group: int) -> None:
        about = self._file.metadata.row_group(group)
        size = about.total_byte_size
        # Columns are sized only if need be: asking a damaged footer for one can abort the process.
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
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, StopIteration) as error:
            problem = " ".join(str(error).split()) or "it lacks rows"
            raise limits.refusal(f"{self._uri} cannot be read as Parquet: {problem}") from error


def _without_nulls(value: object, depth: int, name: object) -> object:
    """Drops the nulls that a struct holds for the fields that only other rows have."""
    if depth > limits.NESTING:
        raise ValueError(limits.TOO_DEEP)
    match value:
        case dict():
            return {
                key: _without_nulls(item, depth + 1, key)
                for key, item in value.items()
                if item is not None
            }
        case [int(), *_]:
            return value
        case list():
            return [_without_nulls(item, depth + 1, name) for item in value]
        case bytes() if name != "bytes" and not row_formats.is_image_column(str(name)):
            return value.decode()
    return value


class _RangeFile(AbstractBufferedFile):
    def __init__(self, file: DataFile) -> None:
        self._fetch_range = lambda start, end: bytes(file.read_range(start, end))
        super().__init__(None, file.uri, size=file.size(), cache_type="none")
