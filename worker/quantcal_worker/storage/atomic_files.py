"""Reads and writes local files. Each written file appears whole or not at all."""

import errno
import glob
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import numpy as np

_SENT_AT_ONCE = 2**26
_UNFINISHED = ".partial"


def read_range(path: Path, start: int, end: int) -> memoryview:
    content = np.empty(end - start, np.uint8).data  # A bytearray would be zeroed first.
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(content) < len(content):
            raise OSError(f"it ends before byte {end:,}")
    return content


def write(path: Path, content: Iterable[memoryview]) -> None:
    """Writes a large file piece by piece, and removes what killed writers of that file left."""
    with _unfinished(path) as unfinished:
        with unfinished.open("wb") as file:
            sent = 0
            for piece in content:
                file.write(piece)
                if file.tell() - sent >= _SENT_AT_ONCE:
                    # This starts the writeback, so that the fsync has little left to wait for.
                    os.posix_fadvise(file.fileno(), sent, 0, os.POSIX_FADV_DONTNEED)
                    sent = file.tell()
            file.flush()
            # A restart trusts any file that has its name, even after the node has lost power.
            os.fsync(file.fileno())
        try:
            unfinished.replace(path)
        except FileNotFoundError:
            # Another writer of the same bytes was first, and has tidied ours away.
            if not path.exists():
                raise
    # A writer that was killed leaves its unfinished file behind.
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*{_UNFINISHED}"):
        stale.unlink(missing_ok=True)


def write_small(path: Path, content: bytes) -> None:
    with _unfinished(path) as unfinished:
        _write_synced(unfinished, content, "wb")
        unfinished.replace(path)


def create(path: Path, content: bytes) -> bool:
    """Writes the file unless it exists, and tells whether it did."""
    with _unfinished(path) as unfinished:
        _write_synced(unfinished, content, "wb")
        try:
            _link_or_copy(unfinished, path)
        except FileExistsError:
            return False
    return True


def check_writable(folder: Path) -> None:
    """Tries what every write needs: to make a file, and to rename it over another."""
    token = secrets.token_hex(4)
    first, second = (folder / f".probe-{token}-{number}{_UNFINISHED}" for number in (1, 2))
    try:
        for path in (first, second):
            _write_synced(path, b"", "xb")
        with suppress(FileNotFoundError):  # Another job may tidy this folder meanwhile.
            first.replace(second)
    except OSError:
        for path in (first, second):
            with suppress(OSError):
                path.unlink()
        raise
    second.unlink(missing_ok=True)


def tidy(folder: Path) -> None:
    """Removes what killed writers have left under a folder, and then every empty folder."""
    for parent, _, names in os.walk(folder, topdown=False):
        for path in filter(is_unfinished, (Path(parent, name) for name in names)):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            Path(parent).rmdir()


def is_unfinished(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(_UNFINISHED)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError as error:
        # SMB shares and mounted buckets have no hard links.
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        _write_synced(target, source.read_bytes(), "xb")


def _write_synced(path: Path, content: bytes, mode: Literal["wb", "xb"]) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _unfinished(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}{_UNFINISHED}")
    try:
        yield unfinished
    finally:
        unfinished.unlink(missing_ok=True)
