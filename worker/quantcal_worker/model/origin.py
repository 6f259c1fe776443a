"""Defines where a model's files come from, and reads them from a folder or a bucket.

The other origin is `hub.origin`.
"""

import errno
import hashlib
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from filelock import FileLock

from quantcal_api.outcome import Cause
from quantcal_api.spec import Storage
from quantcal_worker.common.digests import digest, digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import File, Folder
from quantcal_worker.storage.backend import ReadRange, parallel_map


class ByteRange(NamedTuple):
    file: str
    start: int
    end: int


class Origin(Protocol):
    commit: str | None
    files: dict[str, File]
    outage: StageError | None
    """The error that made a cache stand in for the Hub, so that `files` may be incomplete."""
    is_listed: bool
    """Whether `files` is known to be complete."""

    def read(self, name: str, start: int, end: int) -> memoryview:
        """Reads part of a file, without fetching the rest."""

    def batch_reader(self, batches: Iterable[Iterable[ByteRange]]) -> ReadRange:
        """Returns a `read` for these ranges, which will be read one batch after another."""

    def fetch(self, names: Collection[str]) -> Path:
        """Returns a folder on this machine that holds these files. Each is fetched once."""

    def sha256(self, name: str) -> str: ...


class FolderOrigin:
    commit: str | None = None
    outage: StageError | None = None
    is_listed = True

    def __init__(self, folder: Folder, cache: Path) -> None:
        self.folder = folder
        self.files = folder.files(recursive=True)
        # The key covers the files' versions, so that a model replaced in place is fetched again.
        key = hashlib.sha256(repr((folder.uri, sorted(self.files.items()))).encode()).hexdigest()
        self._copy = cache.absolute() / "models" / key[:32]
        self._cached = Folder.open(str(self._copy), Storage())

    def read(self, name: str, start: int, end: int) -> memoryview:
        return self._nearest(name).read_range(name, start, end)

    def batch_reader(self, batches: Iterable[Iterable[ByteRange]]) -> ReadRange:
        return self.read

    def fetch(self, names: Collection[str]) -> Path:
        if self.folder.path:
            return self.folder.path
        # A full cache may be mounted read-only, so nothing is locked unless a file is missing.
        parallel_map(self._download, [name for name in names if not (self._copy / name).exists()])
        return self._copy

    def sha256(self, name: str) -> str:
        return digest_of_bytes(self._nearest(name).stream(name))

    def _nearest(self, name: str) -> Folder:
        return self._cached if (self._copy / name).exists() else self.folder

    def _lock(self, name: str) -> AbstractContextManager[object]:
        try:
            (locks := Path(f"{self._copy}.locks")).mkdir(parents=True, exist_ok=True)
            return FileLock(locks / digest(name)).acquire()
        except OSError as error:
            raise StageError(
                Cause.STORAGE_FAULT if error.errno == errno.ENOSPC else Cause.STORAGE_DENIED,
                f"the cache lacks part of {self.folder.uri}, and cannot be written ({error}): fill "
                "it with `quantcal prepare`, or set QUANTCAL_CACHE_DIR to a folder of your own",
            ) from error

    def _download(self, name: str) -> None:
        with self._lock(name):
            if not (self._copy / name).exists():
                self._cached.write_stream(name, self.folder.stream(name))
