"""A dataset on the Hugging Face Hub, pinned to one commit and read in ranges. Nothing is cached."""

import re
from collections.abc import Iterator
from functools import partial
from http import HTTPStatus
from itertools import islice
from typing import Any, Self
from urllib.parse import quote, unquote

from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from quantcal_api.outcome import Cause
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.files import DataFile
from quantcal_worker.errors import StageError

_URI = re.compile(
    r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_FIRST_REQUEST, _LARGEST_REQUEST = 2**20, 16 * 2**20
_SILENCE_SECONDS = 30


class HubTree:
    """It makes its own requests, since those of `HfApi` neither retry nor time out."""

    def __init__(self, uri: str, repository: str, revision: str) -> None:
        self._uri = uri
        self._api = f"{constants.ENDPOINT}/api/datasets/{repository}"
        about = self._json(self._get(f"{self._api}/revision/{quote(revision, safe='')}"))
        self._commit = about["sha"]
        self._content = f"{constants.ENDPOINT}/datasets/{repository}/resolve/{self._commit}"
        self.configs: object = (about.get("cardData") or {}).get("configs")

    @classmethod
    def open(cls, uri: str) -> tuple[Self, str]:
        """With the path inside it."""
        if not (parts := _URI.fullmatch(uri)):
            raise limits.refusal(f"{uri} is not hf://datasets/ORG/NAME[@REVISION][/PATH]")
        path = parts["path"] or ""
        root = uri.removesuffix(path).rstrip("/")
        return cls(root, parts["repository"], unquote(parts["revision"] or "main")), path.strip("/")

    def file(self, path: str) -> DataFile | None:
        if not path or "*" in path:
            return None
        beside = self._entries(path.rpartition("/")[0], recursive=False)
        return next((self._file(name, size) for name, size in beside if name == path), None)

    def files(self, folder: str, *, recursive: bool) -> dict[str, DataFile]:
        entries = islice(self._entries(folder, recursive=recursive), limits.FILES + 1)
        return {path.removeprefix(f"{folder}/"): self._file(path, size) for path, size in entries}

    def _entries(self, folder: str, *, recursive: bool) -> Iterator[tuple[str, int]]:
        place = f"{self._api}/tree/{self._commit}/{quote(folder, safe='')}".rstrip("/")
        url = f"{place}?recursive={str(recursive).lower()}"
        while url:
            try:
                page = self._get(url)
            except FileNotFoundError:
                return
            yield from ((e["path"], e["size"]) for e in self._json(page) if e["type"] == "file")
            url = page.links.get("next", {}).get("url")

    def _file(self, path: str, size: int) -> DataFile:
        stream, read = partial(self._stream, path, size), partial(self._read, path)
        return DataFile(f"{self._uri}/{path}", stream, lambda: size, read)

    def _stream(self, path: str, size: int) -> Iterator[bytes]:
        start, step = 0, _FIRST_REQUEST
        while start < size:
            yield self._read(path, start, min(start + step, size))
            start, step = start + step, min(2 * step, _LARGEST_REQUEST)

    def _read(self, path: str, start: int, end: int) -> bytes:
        url = f"{self._content}/{quote(path)}"
        content: bytes = self._get(url, Range=f"bytes={start}-{end - 1}").content
        if len(content) != end - start:
            raise limits.refusal(
                f"{self._uri}/{path}: the server does not answer range requests. "
                "Download the file, and give its path"
            )
        return content

    def _json(self, response: Any) -> Any:
        try:
            return response.json()
        except ValueError as error:
            problem = f"{constants.ENDPOINT} does not answer as the Hub does"
            raise StageError(Cause.STORAGE_FAULT, f"cannot fetch {self._uri}: {problem}") from error

    def _get(self, url: str, **headers: str) -> Any:
        try:
            sent = build_hf_headers() | headers
            response = http_backoff("GET", url, headers=sent, timeout=_SILENCE_SECONDS)
            hf_raise_for_status(response)
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(url) from error
        except errors.RevisionNotFoundError as error:
            raise limits.refusal(f"{self._uri}: there is no such revision") from error
        except errors.OfflineModeIsEnabled as error:
            advice = "unset HF_HUB_OFFLINE, or give the path of a copy"
            raise limits.refusal(f"{self._uri} cannot be read offline: {advice}") from error
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            status = isinstance(error, errors.HfHubHTTPError) and error.response.status_code
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                advice = "check its name, and set HF_TOKEN if it is private or gated"
                raise limits.refusal(f"cannot find {self._uri}: {advice}") from error
            raise StageError(Cause.STORAGE_FAULT, f"cannot fetch {self._uri}: {error}") from error
        return response
