"""Keeps credentials out of text. Mask before cutting a text short: half a secret is not found."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO
from urllib.parse import quote

_MASK = "***"

_SECRET_NAME = re.compile(
    "SECRET|TOKEN|PASSWORD|KEY|CREDENTIAL|SAS|CONNECTION_STRING", re.IGNORECASE
)
_NAMES_A_PLACE = ("_FILE", "_PATH", "_DIR")
_SHORTEST_SECRET = 8
"""Shorter values, such as `false`, are also ordinary words."""

# The first group of each is kept.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password may hold a slash, but a port is no password, nor is az://container@account.
        r"(://)[^\s/@:\[]*:(?!\d+/)\S*(?=@)",
        r"(https?://)[^\s/@]+(?=@)",
        r"([?&;][\w-]*(?:\bsig|signature|credential|token|accesskeyid|accessid)=)[^\s&\"'<>)]+",
        r"(<(?:AWSAccessKeyId|SignatureProvided|StringToSign|CanonicalRequest)\w*>)[^<]+",
    )
]


def mask(text: str) -> str:
    # Longest first, since one secret may hold another.
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return mask_urls(text)


def mask_urls(text: str) -> str:
    """Masks what its form gives away, whatever the environment holds."""
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def one_line(text: object, longest: int) -> str:
    return " ".join(mask(str(text)).split())[:longest]


@contextmanager
def masked_output() -> Iterator[None]:
    """Covers what libraries print too, and the logs that Ray forwards from the ranks."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = map(_MaskedStream, streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _secrets() -> Iterator[str]:
    for name, padded in os.environ.copy().items():
        if _SECRET_NAME.search(name) and not name.endswith(_NAMES_A_PLACE):
            value = padded.strip()
            if len(value) >= _SHORTEST_SECRET:
                in_a_url = quote(value, safe="", errors="replace")
                yield from (value, in_a_url, repr(value)[1:-1], " ".join(value.split()))
