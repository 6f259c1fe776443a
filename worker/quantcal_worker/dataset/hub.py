"""Lists and reads a dataset on the Hugging Face Hub, in ranges from one commit, with no cache."""

import posixpath
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import Self

from huggingface_hub.errors import HfUriError
from huggingface_hub.utils import parse_hf_uri

from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.files import DataFile
from quantcal_worker.dataset.image_folder import ImageFolder
from quantcal_worker.model.hub.client import HubClient

_FIRST_REQUEST, _LARGEST_REQUEST = 2**20, 16 * 2**20


class HubTree:
    def __init__(self, uri: str, repository: str, revision: str) -> None:
        self._uri, self._hub = uri, HubClient(repository, "dataset")
        about = self._hub.revision_info(revision)
        self._commit = about["sha"]
        self.configs: object = (about.get("cardData") or {}).get("configs")
        self._listed = cache(partial(self.files, recursive=False))

    @classmethod
    def open(cls, uri: str) -> tuple[Self, str]:
        """Returns the repository that the URI names, and the path inside it."""
        refusal = limits.refusal(f"{uri} is not hf://datasets/ORG/NAME[@REVISION][/PATH]")
        try:
            parts = parse_hf_uri(uri)
        except HfUriError as error:
            raise refusal from error
        if parts.type != "dataset":
            raise refusal
        root = uri.rstrip("/").removesuffix(parts.path_in_repo).rstrip("/")
        return cls(root, parts.id, parts.revision or "main"), parts.path_in_repo.strip("/")

    def file(self, path: str) -> DataFile | None:
        if not path or "*" in path:
            return None
        beside = self._hub.sizes(self._commit, path.rpartition("/")[0], recursive=False)
        return next((self._file(name, size) for name, size in beside if name == path), None)

    def files(self, folder: str, *, recursive: bool) -> dict[str, DataFile]:
        entries = islice(
            self._hub.sizes(self._commit, folder, recursive=recursive), limits.FILES + 1
        )
        return {path.removeprefix(f"{folder}/"): self._file(path, size) for path, size in entries}

    def image_folder(self, folder: str, name: str) -> ImageFolder:
        """The images may be anywhere in the repository."""
        return ImageFolder(
            self._uri, posixpath.dirname(posixpath.join(folder, name)), self._find, None
        )

    def _find(self, path: str) -> Iterator[bytes]:
        folder, _, name = path.rpartition("/")
        if not (file := self._listed(folder).get(name)):
            raise FileNotFoundError(path)
        return file.stream()

    def _file(self, path: str, size: int) -> DataFile:
        stream, read = (
            partial(self._stream, path, size),
            partial(self._hub.read, self._commit, path),
        )
        return DataFile(f"{self._uri}/{path}", stream, lambda: size, read)

    def _stream(self, path: str, size: int) -> Iterator[bytes]:
        start, step = 0, _FIRST_REQUEST
        while start < size:
            yield bytes(self._hub.read(self._commit, path, start, min(start + step, size)))
            start, step = start + step, min(2 * step, _LARGEST_REQUEST)


def public_name(uri: str) -> str | None:
    """Returns the repository of a dataset's URI, if the Hub says that it is not private."""
    if not uri.startswith("hf://"):
        return None
    try:
        parts = parse_hf_uri(uri)
        about = HubClient(parts.id, "dataset").revision_info(parts.revision or "main", retry=False)
    except (HfUriError, StageError):
        return None
    return parts.id if about.get("private") is False else None
