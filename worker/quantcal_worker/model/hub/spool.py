"""Batches range reads through temporary files, to stay under a Hub mirror's rate limit."""

import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.origin import ByteRange
from quantcal_worker.storage import cache_root

Stream = Callable[[str, int, int], Iterator[bytes]]

_REQUESTS_A_FILE: Final = 4
"""A batch takes at most this many requests a file, and fetches the gaps that this leaves."""
_GAP_WORTH_A_REQUEST: Final = 16 * 2**20
_BATCHES_KEPT: Final = 3
"""While the quantizer refines a shard, it reads from the next and writes the last."""


@dataclass(frozen=True, eq=False)
class _Run:
    """The ranges of one file, in order, that one request covers."""

    batch: int
    ranges: list[ByteRange]


class Spool:
    """Serves batches of ranges that are read together, and keeps the latest on a disk."""

    def __init__(self, stream: Stream, batches: Iterable[Iterable[ByteRange]]) -> None:
        self._stream, self._lock = stream, threading.Lock()
        self._ranges: dict[str, list[tuple[ByteRange, _Run]]] = defaultdict(list)
        for number, batch in enumerate(batches):
            for run in _runs(number, batch):
                self._ranges[run.ranges[0].file] += [(each, run) for each in run.ranges]
        for ranges in self._ranges.values():
            ranges.sort(key=lambda pair: pair[0])
        self._copies: dict[int, dict[_Run, _Copy]] = {}

    def read(self, file: str, start: int, end: int) -> memoryview:
        """Reads all or part of one of the batches' ranges."""
        ranges = self._ranges[file]
        within, run = ranges[bisect_right(ranges, start, key=lambda pair: pair[0].start) - 1]
        if not within.start <= start <= end <= within.end:
            raise StageError(Cause.INVALID_MODEL, f"{file} has tensors whose bytes overlap")
        with _disk_errors():
            with self._lock:
                copies = self._copies.setdefault(run.batch, {})
                if len(self._copies) > _BATCHES_KEPT:
                    # A neighbour is still to be read, however long it has rested.
                    del self._copies[max(self._copies, key=lambda kept: abs(kept - run.batch))]
                copy = copies.get(run) or copies.setdefault(run, _Copy(run.ranges))
            return copy.read(self._stream, start, end)


class _Copy:
    """Holds a run in a sparse temporary file, which is deleted when its last reader is done."""

    def __init__(self, ranges: list[ByteRange]) -> None:
        self._ranges, self._lock, self._is_filled = ranges, threading.Lock(), False
        cache_root().mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=cache_root())  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def read(self, stream: Stream, start: int, end: int) -> memoryview:
        content = memoryview(bytearray(end - start))
        with self._lock:
            if not self._is_filled:
                self._fill(stream)
                self._is_filled = True
            self._file.seek(start - self._ranges[0].start)
            if self._file.readinto(content) < len(content):
                raise OSError(f"a temporary file ends before byte {end:,}")
        return content

    def _fill(self, stream: Stream) -> None:
        file, position, _ = self._ranges[0]
        upcoming = 0
        self._file.seek(0)
        for piece in stream(file, position, max(each.end for each in self._ranges)):
            while upcoming < len(self._ranges) - 1 and self._ranges[upcoming].end <= position:
                upcoming += 1
            position += len(piece)
            if self._ranges[upcoming].start < position:
                self._file.write(piece)
            else:
                self._file.seek(len(piece), os.SEEK_CUR)


def _runs(batch: int, ranges: Iterable[ByteRange]) -> Iterator[_Run]:
    """Splits each file's ranges at their widest gaps."""
    by_file = defaultdict(list)
    for each in sorted(ranges):
        if each.start < each.end:
            by_file[each.file].append(each)
    for found in by_file.values():
        gaps = [(b.start - a.end, index) for index, (a, b) in enumerate(pairwise(found), 1)]
        widest = sorted(gaps, reverse=True)[: _REQUESTS_A_FILE - 1]
        cuts = sorted(index for gap, index in widest if gap > _GAP_WORTH_A_REQUEST)
        for first, last in pairwise([0, *cuts, len(found)]):
            yield _Run(batch, found[first:last])


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StageError(
            Cause.STORAGE_FAULT,
            f"cannot keep tensors from the Hub's mirror in {cache_root()} ({error}): make room "
            "there, or set QUANTCAL_CACHE_DIR to another folder",
        ) from error
