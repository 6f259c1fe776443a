"""Sends requests to the Hub, and reads byte ranges of a file from wherever the Hub keeps it.

`client` builds on this. The library's own `HfFileSystem` asks the Hub again for every range.
"""

import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)

_SILENCE_SECONDS: Final = 10
_RETRIES: Final = 5
_MOST_REDIRECTS: Final = 20


class RangeIgnoredError(Exception):
    """The server answered a range request with the whole file."""


@dataclass(frozen=True)
class _Location:
    url: str
    takes_token: bool
    """Whether the URL is on the endpoint's own host."""


class RemoteFile:
    """One file of one commit. The Hub is asked for its location once, and when that expires."""

    def __init__(self, url: str, *, needs_ranges: bool) -> None:
        self._url, self._needs_ranges = url, needs_ranges
        self._location: _Location | None = None
        self._lock = threading.Lock()

    @property
    def is_on_cdn(self) -> bool:
        """Whether a read costs no request to the Hub, nor to a mirror of it."""
        location = self._located()
        return not location.takes_token and "/resolve" not in location.url.partition("?")[0]

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        """Makes one request, and another from where it stopped if the connection is lost."""
        fruitless = 0
        while start < end:
            before = start
            with self._open(start, end) as response:
                skip = self._bytes_to_skip(response, start, end)
                try:
                    for piece in response.iter_bytes():
                        wanted = piece[skip : skip + end - start]
                        skip = max(0, skip - len(piece))
                        # A body that is read to its end leaves the connection fit for reuse.
                        if piece and start == end:
                            return
                        start += len(wanted)
                        yield wanted
                except Exception:  # The Hub's client lets its HTTP library's errors through.
                    fruitless = fruitless + 1 if start == before else 0
                    if fruitless > _RETRIES:
                        raise
                    continue
            if start == before:
                raise OSError(f"it ends before byte {end:,}")

    def _bytes_to_skip(self, response: Any, start: int, end: int) -> int:
        """Returns 0, unless a mirror has ignored the range and sends the whole file."""
        is_partial = response.status_code == 206 or "Content-Range" in response.headers
        if is_partial or response.headers.get("Content-Length") == str(end - start):
            return 0
        if self._needs_ranges:
            raise RangeIgnoredError
        return start

    @contextmanager
    def _open(self, start: int, end: int) -> Iterator[Any]:
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with ExitStack() as stack:

            def get(location: _Location) -> Any:
                sent = request("GET", location.url, headers, with_token=location.takes_token)
                return stack.enter_context(sent)

            location = self._located()
            try:
                response = get(location)
            except HfHubHTTPError as error:
                # CDNs differ in how they refuse a signature that has expired.
                if location.url == self._url or not error.response.is_client_error:
                    raise
                response = get(self._located(expired=location))
            yield response

    def _located(self, expired: _Location | None = None) -> _Location:
        with self._lock:
            if self._location is None or self._location is expired:
                self._location = self._locate()
            return self._location

    def _locate(self) -> _Location:
        """Follows the redirects. It asks for no range, which a CDN's signature might cover."""
        location = _Location(self._url, takes_token=True)
        for _ in range(_MOST_REDIRECTS):
            with request("HEAD", location.url, with_token=location.takes_token) as response:
                if not (following := response.next_request):
                    return location
            here, there = response.url, following.url
            same_origin = there.netloc == here.netloc and there.scheme in (here.scheme, "https")
            location = _Location(str(following.url), location.takes_token and same_origin)
            # A mirror may redirect to another mirror, or to the Hub itself.
            if not location.takes_token and "/resolve" not in following.url.path:
                return location
        raise OSError("the Hub redirects in a circle")


@contextmanager
def request(
    method: Literal["GET", "HEAD"],
    url: str,
    headers: dict[str, str] | None = None,
    *,
    with_token: bool = True,
    retry: bool = True,
) -> Iterator[Any]:
    """Sends a request. With `retry` it outlasts faults, and waits as long as a 429 asks.

    The body of a range is left for the caller to read.
    """
    send = partial(
        http_stream_backoff if headers and "Range" in headers else _whole_response,
        method,
        url,
        headers=build_hf_headers(token=None if with_token else False) | (headers or {}),
        timeout=timeout_seconds() if retry else _SILENCE_SECONDS,
        max_retries=_RETRIES if retry else 0,
        follow_redirects=method == "GET",
    )
    with ExitStack() as stack:
        try:
            # The library would take a refused certificate for a lost connection, and retry it.
            response = stack.enter_context(send(retry_on_exceptions=()))
        except Exception as error:
            answered = (HfHubHTTPError, ssl.SSLCertVerificationError)
            if not retry or any(isinstance(link, answered) for link in causes(error)):
                raise
            response = stack.enter_context(send())
        if not response.next_request:
            hf_raise_for_status(response)
        yield response


def timeout_seconds() -> int:
    """Returns the timeout of a request that has no cached copy to fall back on."""
    return max(_SILENCE_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)


@contextmanager
def _whole_response(method: Literal["GET", "HEAD"], url: str, **options: Any) -> Iterator[Any]:
    yield http_backoff(method, url, **options)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error, and then each error that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
