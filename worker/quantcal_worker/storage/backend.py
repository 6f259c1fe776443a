"""Defines the protocol of a `Folder`'s backends, and a way to keep several requests under way."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

ReadRange = Callable[[str, int, int], memoryview]
"""A function that reads a named file from one byte up to another."""

_Result = TypeVar("_Result")

REQUESTS_AT_ONCE = 8
REQUEST_BYTES = 16 * 2**20
"""The bytes in one request. S3 and GCS take 10,000 parts, so a file may have 156 GiB."""


@dataclass(frozen=True)
class File:
    size: int
    version: str
    """The ETag or the commit. On a disk it is the modification time, which anybody can set."""
    ctime: int = field(default=0, repr=False, compare=False)
    """On a disk, when the kernel last saw the file change, in nanoseconds."""
    inode: int = field(default=0, repr=False, compare=False)
    """The file's inode on a disk. It may differ between mounts of one volume."""


class Backend(Protocol):
    """A key is a path from the root of the disk or the bucket."""

    def files(self, prefix: str, *, recursive: bool) -> dict[str, File]: ...

    def read_range(self, key: str, start: int, end: int) -> memoryview: ...

    def stream(self, key: str) -> Iterator[bytes]: ...

    def write(self, key: str, content: bytes) -> None: ...

    def write_stream(self, key: str, parts: Iterator[memoryview]) -> None: ...

    def create(self, key: str, content: bytes) -> bytes: ...

    def delete(self, key: str) -> None: ...

    def move(self, key: str, target: str) -> bool:
        """Returns False if the file cannot be moved without reading it."""

    def check_writable(self, prefix: str) -> None: ...


def is_hidden_folder(name: str) -> bool:
    # The root of a volume has a folder that only root may read.
    return name.startswith((".", "lost+found"))


def parallel_map(request: Callable[..., _Result], *arguments: Iterable[Any]) -> list[_Result]:
    """Works as `map` does, with several requests under way at once."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, *arguments))
