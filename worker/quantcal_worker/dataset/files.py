"""Defines a dataset's file, what its name says of it, and how files are listed in storage."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from quantcal_api.spec import DatasetFormat, Storage
from quantcal_worker.dataset.image_folder import ImageFolder
from quantcal_worker.storage import Folder

_FORMATS: dict[str, DatasetFormat] = {
    **dict.fromkeys(("jsonl", "ndjson", "jsonlines"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("txt", "text"), "text"),
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_EXTENSION = re.compile(rf"\.(\w+?)(\.({'|'.join(_COMPRESSIONS)}))?$")


def format_by_name(name: str) -> DatasetFormat | None:
    found = _EXTENSION.search(name.lower())
    return _FORMATS.get(found[1]) if found else None


def compression_by_name(name: str) -> str | None:
    return _COMPRESSIONS.get(name.lower().rpartition(".")[2])


@dataclass(frozen=True)
class DataFile:
    uri: str
    stream: Callable[[], Iterator[bytes]]
    size: Callable[[], int]
    read_range: Callable[[int, int], bytes | memoryview]
    path: Path | None = None
    """The file's path, if the file is on this machine."""
    image_folder: ImageFolder | None = None
    """Where the rows' images are. A file has it once it has been chosen for a dataset."""


class Tree(Protocol):
    """A place that holds dataset files: a `StorageTree` or a `HubTree`."""

    def file(self, path: str) -> DataFile | None:
        """Returns None if the path names a folder or nothing."""

    def files(self, folder: str, *, recursive: bool) -> dict[str, DataFile]:
        """Returns the folder's files by their paths inside it."""

    def image_folder(self, folder: str, name: str) -> ImageFolder:
        """Returns where the images are for the file `name` of the dataset in `folder`."""


class StorageTree:
    """Finds files on a disk, a PersistentVolumeClaim or an object store, by their whole URIs."""

    def __init__(self, storage: Storage) -> None:
        self._open = cache(lambda uri: Folder.open(uri or "/", storage))

    def file(self, path: str) -> DataFile | None:
        parent, _, name = path.rpartition("/")
        if parent.endswith(":/") or not name:  # The path names a bucket or a folder.
            return None
        folder = self._open(parent)
        if folder.path:
            local = folder.path / name
            return _file(folder, name, lambda: local.stat().st_size) if _is_file(local) else None
        try:
            # Listing would take a further permission, so the size waits until Parquet needs it.
            found = next(folder.stream(name), None)
        except FileNotFoundError:
            return None
        return _file(folder, name, lambda: folder.files()[name].size) if found else None

    def files(self, folder: str, *, recursive: bool) -> dict[str, DataFile]:
        inside = self._open(folder)
        try:
            listed = inside.files(recursive=recursive)
        except FileNotFoundError:
            return {}
        return {name: _file(inside, name, partial(int, each.size)) for name, each in listed.items()}

    def image_folder(self, folder: str, name: str) -> ImageFolder:
        root = self._open(folder)
        return ImageFolder(root.uri, name.rpartition("/")[0], root.stream, root.path)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return True  # Reading it will say what is wrong.


def _file(folder: Folder, name: str, size: Callable[[], int]) -> DataFile:
    uri = f"{folder.uri.rstrip('/')}/{name}"
    stream, read = partial(folder.stream, name), partial(folder.read_range, name)
    return DataFile(uri, stream, size, read, (folder / name).path)
