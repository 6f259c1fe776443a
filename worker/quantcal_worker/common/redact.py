"""Keeps credentials and control characters out of the text that leaves the process.

Mask before cutting a text short: half a secret is not found.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast
from urllib.parse import quote

from rich.file_proxy import FileProxy

_MASK = "***"

_SECRET_NAME = re.compile(
    "SECRET|TOKEN|PASSWORD|KEY|CREDENTIAL|SAS|CONNECTION_STRING", re.IGNORECASE
)
_NAMES_A_PLACE = ("_FILE", "_PATH", "_DIR")
_SHORTEST_SECRET = 8
"""The shortest value that is masked. Shorter ones, such as `false`, are also ordinary words."""

# A password may hold a slash, but a port is no password, nor is az://container@account.
_AFTER_A_USER = re.compile(r"://[^\s/@:\[]*:(?!\d+/)\S*")

# The first group of each pattern is kept, and the rest of the match is masked.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(https?://)[^\s/@]+(?=@)",
        r"([?&;][\w-]*(?:\bsig|signature|credential|token|accesskeyid|accessid)=)[^\s&\"'<>)]+",
        r"(<(?:AWSAccessKeyId|SignatureProvided|StringToSign|CanonicalRequest)\w*>)[^<]+",
    )
]

# C0, C1, Unicode's line breaks and direction marks, and the surrogates of undecodable file names.
_CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_CONTROL_BUT_LAYOUT = re.compile(rf"(?![\t\n]){_CONTROL.pattern}")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_REDRAW = re.compile(r"(\x1b\[A)+\Z|\r?")
"""How tqdm, which shows downloads, starts a write: it moves up to a bar, or back along one."""


def mask(text: str) -> str:
    # The longest is masked first, since one secret may hold another.
    for secret in sorted(_secrets(), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return mask_urls(text)


def mask_urls(text: str) -> str:
    """Masks the passwords, tokens and signatures in URLs, whatever the environment holds."""
    text = _AFTER_A_USER.sub(_without_password, text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def printable(text: str) -> str:
    """Returns the text as one masked line, with each control character spelled as an escape."""
    return _CONTROL.sub(_escape, mask(text))


def printable_traceback(error: BaseException) -> str:
    """Formats a traceback in which no exception's message can start a line of its own."""
    whole = traceback.TracebackException.from_exception(error)
    frames: set[str] = set()
    pending = [whole]
    while pending:
        each = pending.pop()
        frames.update(each.stack.format())
        pending += filter(None, (each.__cause__, each.__context__))
    pieces = (
        piece if piece in frames else printable(piece.strip("\n")) + "\n"
        for piece in whole.format()
    )
    return "".join(pieces)


def one_line(text: object, longest: int) -> str:
    return " ".join(mask(str(text)).split())[:longest]


@contextmanager
def masked_output() -> Iterator[None]:
    """Masks stdout and stderr, which carry libraries' output and the logs that Ray forwards.

    Colours are dropped, since a library's own cannot be told from those in a name that it quotes.
    """
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = map(_MaskedStream, streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


def real_stderr() -> TextIO:
    """Returns the stream under ours and rich's, for text whose escape sequences are our own."""
    stream: Any = sys.stderr
    while isinstance(stream, _MaskedStream | FileProxy):
        stream = stream.stream if isinstance(stream, _MaskedStream) else stream.rich_proxied_file
    return cast(TextIO, stream)


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        redraw = found[0] if (found := _REDRAW.match(text)) else ""
        plain = mask(_COLOUR.sub("", text.removeprefix(redraw)))
        self.stream.write(redraw + _CONTROL_BUT_LAYOUT.sub(_escape, plain))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _without_password(url: re.Match[str]) -> str:
    """Masks up to the last @. A pattern would take quadratic time on a URL that has none."""
    _, at, rest = url[0].rpartition("@")
    return f"://{_MASK}@{rest}" if at else url[0]


def _escape(control: re.Match[str]) -> str:
    """Escapes a control character. Those beyond C0 may stand in JSON, so they get its escape."""
    character = control[0]
    return repr(character)[1:-1] if character < " " else f"\\u{ord(character):04x}"


def _secrets() -> Iterator[str]:
    for name, padded in os.environ.copy().items():
        if _SECRET_NAME.search(name) and not name.endswith(_NAMES_A_PLACE):
            value = padded.strip()
            if len(value) >= _SHORTEST_SECRET:
                in_a_url = quote(value, safe="", errors="replace")
                yield from (value, in_a_url, repr(value)[1:-1], " ".join(value.split()))
