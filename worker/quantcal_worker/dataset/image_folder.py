"""Reads the image that a row names. No URL is fetched, and no path leaves the dataset's folder."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from quantcal_worker.dataset import limits

_URL = re.compile(r"[a-z][a-z0-9+.-]+://|data:", re.IGNORECASE)
_FILE_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_PATH = re.compile(r"[^\x00-\x1f\x7f\ud800-\udfff]{1,1024}")


@dataclass(frozen=True)
class ImageFolder:
    """The dataset's folder, as the rows of one file see it."""

    uri: str
    inner: str
    """The folder of the rows' file within it, where a relative path is tried first."""
    stream: Callable[[str], Iterator[bytes]]
    """Reads a path within the folder, or raises FileNotFoundError."""
    path: Path | None
    """The folder's path, if it is on this machine."""

    def read(self, name: str) -> bytes:
        """Returns the file's content, or raises ValueError."""
        if scheme := _FILE_URL.match(name):
            name = unquote(name[scheme.end() :])
        elif _URL.match(name):
            # A URL may carry a signature, so it is not shown.
            raise ValueError("it is a URL, and none is fetched: give a path, or a Base64 data URI")
        if not _PATH.fullmatch(name):
            raise ValueError("it is neither a path nor a data URI")
        if not (candidates := self._candidates(name.replace("\\", "/"))):
            raise ValueError(f"{name} is outside the dataset's folder, {self.uri}")
        for candidate in candidates:
            with suppress(FileNotFoundError):
                if self.path:
                    _check_local(self.path, candidate)
                return _bounded(self.stream(candidate))
        raise ValueError(f"there is no file {name} in {self.uri}")

    def _candidates(self, name: str) -> list[str]:
        """Returns the paths within the folder that the name may mean."""
        if name.startswith("/"):
            paths = [posixpath.relpath(name, self.path)] if self.path else []
        else:
            paths = [posixpath.normpath(posixpath.join(base, name)) for base in (self.inner, "")]
        # macOS writes an accent apart from its letter, and other systems keep what they are given.
        paths += [unicodedata.normalize(form, path) for path in paths for form in ("NFC", "NFD")]
        return [path for path in dict.fromkeys(paths) if path.split("/")[0] not in ("..", ".")]


def _check_local(folder: Path, name: str) -> None:
    root, real = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / name))
    if not any(map(real.is_relative_to, [root, *_hub_blobs(root)])):
        raise ValueError(f"{name} is a link that leads outside the dataset's folder, {folder}")
    # Reading a pipe or a device might never end.
    if not os.path.isfile(real):  # noqa: PTH113 - Path.is_file can raise
        raise FileNotFoundError(name)


def _hub_blobs(root: Path) -> Iterator[Path]:
    """Yields the folders that the links of a snapshot in the Hub's cache lead to."""
    for snapshots in root.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("datasets--"):
            yield from (repository / "blobs", repository.parent / "blobs")


def _bounded(pieces: Iterator[bytes]) -> bytes:
    content = bytearray()
    for piece in pieces:
        content += piece
        if len(content) > limits.IMAGE_SIZE:
            raise ValueError(limits.IMAGE_TOO_LARGE)
    return bytes(content)
