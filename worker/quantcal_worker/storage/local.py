"""Keeps files on this machine. obstore's local store would refuse or hide names such as `run#1`."""

import errno
import os
import stat
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from quantcal_worker.common.packing import spans
from quantcal_worker.storage import atomic_files, backend
from quantcal_worker.storage.backend import File, is_hidden_folder


class Local:
    def files(self, prefix: str, *, recursive: bool) -> dict[str, File]:
        return dict(_walk(Path("/", prefix), recursive, ()))

    def read_range(self, key: str, start: int, end: int) -> memoryview:
        return atomic_files.read_range(Path("/", key), start, end)

    def stream(self, key: str) -> Iterator[bytes]:
        path = Path("/", key)
        if path.is_dir():
            raise FileNotFoundError(f"{path} is a folder")
        with path.open("rb") as file:
            opened = os.fstat(file.fileno())
            for span in spans(opened.st_size, backend.REQUEST_BYTES):
                piece = file.read(len(span))
                # A file that is read in one piece may be replaced meanwhile, as a lock is.
                replaced = span.start > 0 and _file(path.stat()) != _file(opened)
                if replaced or len(piece) < len(span):
                    raise OSError("it changed while it was being read")
                yield piece

    def write(self, key: str, content: bytes) -> None:
        atomic_files.write_small(Path("/", key), content)

    def write_stream(self, key: str, parts: Iterator[memoryview]) -> None:
        atomic_files.write(Path("/", key), parts)

    def create(self, key: str, content: bytes) -> bytes:
        return (
            content if atomic_files.create(Path("/", key), content) else Path("/", key).read_bytes()
        )

    def delete(self, key: str) -> None:
        Path("/", key).unlink()

    def move(self, key: str, target: str) -> bool:
        Path("/", target).parent.mkdir(parents=True, exist_ok=True)
        try:
            Path("/", key).replace(Path("/", target))
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    def check_writable(self, prefix: str) -> None:
        path = Path("/", prefix)
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        try:
            atomic_files.check_writable(nearest)
        except FileNotFoundError as error:  # This is a dangling link, or a folder such as /proc.
            raise PermissionError(f"no file can be made in {nearest}") from error


def _walk(folder: Path, recursive: bool, above: tuple[Path, ...]) -> Iterator[tuple[str, File]]:
    """Follows links, as the Hub's cache needs, except those that lead back up."""
    if not folder.is_dir() or (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        try:
            status = path.stat()
        except FileNotFoundError:  # A broken link, or a file that has just gone.
            continue
        if not stat.S_ISDIR(status.st_mode):
            if not atomic_files.is_unfinished(path):
                yield path.name, _file(status)
        elif recursive and not is_hidden_folder(path.name):
            for rest, file in _walk(path, recursive, (*above, real)):
                yield f"{path.name}/{rest}", file


def _file(status: os.stat_result) -> File:
    seconds, nanoseconds = divmod(status.st_mtime_ns, 10**9)
    modified = datetime.fromtimestamp(seconds, UTC).replace(microsecond=nanoseconds // 1000)
    return File(status.st_size, modified.isoformat(), status.st_ctime_ns, status.st_ino)
