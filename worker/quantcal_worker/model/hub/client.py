"""Asks the Hugging Face Hub about one repository, and explains the Hub's refusals.

The library's own calls do not serve: `model_info` never retries, `list_repo_tree` never times out,
and `resolve_revision` does not tell when the cache has stood in for the Hub.
"""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from errno import EACCES, EROFS
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, paginate

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.hub.requests import (
    RangeIgnoredError,
    RemoteFile,
    causes,
    request,
    timeout_seconds,
)


class HubUnavailableError(StageError):
    """The Hub gave no answer, so a cached copy may stand in."""


@dataclass(frozen=True)
class HubClient:
    repository: str
    kind: Literal["model", "dataset"] = "model"
    _opened: dict[tuple[str, str], RemoteFile] = field(default_factory=dict, init=False)

    def revision_info(self, revision: str, *, retry: bool = True) -> dict[str, Any]:
        """Returns the Hub's description of a revision, whose commit is under `sha`."""
        with self._translated(revision):
            url = f"{self._api}/revision/{quote(revision, safe='')}"
            with request("GET", url, retry=retry) as response:
                found = dict(response.json())
            return found | {"sha": str(found["sha"])}

    def sizes(
        self, commit: str, folder: str = "", *, recursive: bool = True
    ) -> Iterator[tuple[str, int]]:
        """Yields each file's path and size. A folder that does not exist has no files."""
        return ((each["path"], each["size"]) for each in self._files(commit, folder, recursive))

    def hashes(self, commit: str) -> dict[str, str]:
        """Returns the SHA-256 of each file in large file storage, where all weight files are."""
        files = self._files(commit, "", True)
        stated = {each["path"]: (each.get("lfs") or {}).get("oid", "") for each in files}
        # The Hub masks them for a gated repository that the caller may not read.
        return {name: oid for name, oid in stated.items() if re.fullmatch("[0-9a-f]{64}", oid)}

    def _files(self, commit: str, folder: str, recursive: bool) -> Iterator[dict[str, Any]]:
        url = f"{self._api}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
        with self._translated(commit), suppress(errors.EntryNotFoundError):
            entries = paginate(url, {"recursive": recursive}, build_hf_headers(), timeout_seconds())
            yield from (entry for entry in entries if entry["type"] == "file")

    def read(self, commit: str, name: str, start: int, end: int) -> memoryview:
        content = memoryview(bytearray(end - start))
        filled = 0
        for piece in self.stream(commit, name, start, end):
            content[filled : filled + len(piece)] = piece
            filled += len(piece)
        return content

    def stream(self, commit: str, name: str, start: int, end: int) -> Iterator[bytes]:
        with self._translated(commit, name):
            yield from self._remote(commit, name).stream(start, end)

    def is_on_cdn(self, commit: str, name: str) -> bool:
        with self._translated(commit, name):
            return self._remote(commit, name).is_on_cdn

    def _remote(self, commit: str, name: str) -> RemoteFile:
        repository = self.uri.removeprefix("hf://")
        url = f"{constants.ENDPOINT}/{repository}/resolve/{commit}/{quote(name)}"
        # A dataset is read in too many pieces for each to begin at the file's first byte.
        remote = RemoteFile(url, needs_ranges=self.kind == "dataset")
        return self._opened.setdefault((commit, name), remote)

    def download(self, commit: str, name: str, cache: Path) -> None:
        with self._translated(commit, name):
            hub.hf_hub_download(self.repository, name, revision=commit, cache_dir=cache)

    @property
    def uri(self) -> str:
        prefix = "hf://datasets/" if self.kind == "dataset" else "hf://"
        return f"{prefix}{self.repository}"

    @property
    def _api(self) -> str:
        return f"{constants.ENDPOINT}/api/{self.kind}s/{self.repository}"

    @property
    def _cause(self) -> Cause:
        return Cause.INVALID_MODEL if self.kind == "model" else Cause.INVALID_DATASET

    @contextmanager
    def _translated(self, revision: str, name: str | None = None) -> Iterator[None]:
        """Turns any error of a request into a StageError that says what to do."""
        what = f"{name or f'revision {revision}'} of {self.uri}"
        if self.kind == "model":
            what += " is not in the cache, and"
            offline = (
                "HF_HUB_OFFLINE is set: unset it, or fill the cache with "
                f"`hf download {self.repository} --revision {revision}`"
            )
        else:
            offline = "cannot be read offline: unset HF_HUB_OFFLINE, or give the path of a copy"
        if hub.is_offline_mode():
            raise HubUnavailableError(self._cause, f"{what} {offline}")
        try:
            yield
        except RangeIgnoredError as error:
            raise StageError(
                self._cause,
                f"{self.uri}/{name}: the server does not answer range requests. Download the "
                "file, and give its path",
            ) from error
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            for link in causes(error):
                if refusal := _refusal(link, self.uri, revision, self._cause):
                    raise refusal from error
            reason = next(
                link for link in causes(error) if not isinstance(link, errors.EntryNotFoundError)
            )
            raise HubUnavailableError(
                Cause.STORAGE_FAULT, f"{what} cannot be fetched: {reason}"
            ) from error


def _refusal(error: BaseException, uri: str, revision: str, cause: Cause) -> StageError | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        return HubUnavailableError(
            Cause.INVALID_SPEC,
            f"cannot fetch {uri}: the certificate of {constants.ENDPOINT}, or of its CDN, is not "
            "trusted. Put its CA's certificate in storage.caBundle, or name it in SSL_CERT_FILE",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return StageError(cause, f"{uri} has no such revision: {revision}")
    if isinstance(error, errors.HfHubHTTPError):
        # A CDN that refuses a fresh signature has a fault, which says nothing of the token.
        url = error.response.url
        is_from_hub = (
            str(url).startswith(constants.ENDPOINT) or "/resolve" in url.path or "/api/" in url.path
        )
        if error.response.status_code not in (401, 403, 404) or not is_from_hub:
            return None
        has_token = bool(hub.get_token())
        if isinstance(error, errors.GatedRepoError):
            who = "as the owner of the token in use" if has_token else "and set HF_TOKEN"
            message = f"{uri} is gated: accept its terms on its page on the Hub, {who}"
        elif has_token:
            message = f"cannot find {uri}: check its name, and that HF_TOKEN is valid for it"
        else:
            message = f"cannot find {uri}: check its name, and set HF_TOKEN if it is private"
        return StageError(cause, message)
    if isinstance(error, OSError) and error.errno in (EACCES, EROFS) and error.filename:
        return StageError(
            Cause.STORAGE_DENIED,
            f"the cache lacks part of {uri}, and {error.filename} cannot be written: fill it "
            "with `quantcal prepare`, or set QUANTCAL_CACHE_DIR to a folder of your own",
        )
    return None
