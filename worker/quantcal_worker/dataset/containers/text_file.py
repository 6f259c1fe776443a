"""A file's bytes as text: unpacked, decoded, and with one kind of line end."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any

from quantcal_worker.dataset import limits

_HEAD = 2**16
_BLOCK = 2**18
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
"""The second is pzstd's."""
_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_NOT_READ = {
    (b"version https://git-lfs",): "is a Git LFS pointer: run git lfs pull",
    (b"PK\x03\x04",): "is a zip archive or a workbook: unpack it, or save it as CSV",
    (b"\xfd7zXZ", b"BZh91AY"): "is packed with xz or bzip2: unpack it, or use gzip or zstd",
    (b"ARROW1", b"\xff\xff\xff\xff"): "is an Arrow file: save it with to_parquet",
    (b"PAR1\x15",): "is Parquet inside gzip or zstd: unpack it",
}


class TextFile:
    """To be read once, by `read` or by `lines`."""

    def __init__(self, uri: str, chunks: Iterator[bytes]) -> None:
        self.uri = uri
        start, chunks = _peek(chunks)
        if start.startswith((b"\x1f\x8b", *_ZSTD)):
            start, chunks = _peek(_unpacked(uri, chunks, zstd=start.startswith(_ZSTD)))
        for signs, problem in _NOT_READ.items():
            if start.startswith(signs):
                raise limits.refusal(f"{uri} {problem}")
        marked = (name for marks, name in _ENCODINGS.items() if start.startswith(marks))
        encoding = next(marked, "utf-8-sig")

        self.head = io.StringIO(start.decode(encoding, "ignore"), newline=None).read()
        """The start of the text, to tell its layout by."""
        if "\0" in self.head[:16] or self.head[:512].count("\0") > 64:
            raise limits.refusal(f"{uri} is not UTF-8 text: unpack it, or save it as UTF-8")
        # A byte that is not UTF-8 is kept, to spoil only its own row. See `check_encoding`.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        self._text = io.TextIOWrapper(io.BufferedReader(_Joined(chunks), _BLOCK), encoding, errors)
        self.read = self._text.read

    def lines(self) -> Iterator[str]:
        read = partial(self._text.readline, limits.ROW_SIZE + 1)
        last_filled = 0
        for number, line in enumerate(iter(read, ""), 1):
            if len(line) > limits.ROW_SIZE:
                raise limits.refusal(f"{self.uri}, line {number}: {limits.ROW_TOO_LARGE}")
            if not line.isspace():
                last_filled = number
            elif number - last_filled > limits.BLANK_LINES:
                raise limits.refusal(
                    f"{self.uri}, line {last_filled + 1}: more than {limits.BLANK_LINES:,} blank "
                    "lines follow, as in a decompression bomb. Remove them"
                )
            # Files that were joined keep their byte order marks.
            yield line.removeprefix("\ufeff")


def check_encoding(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text: save the file as UTF-8") from None
    return text


@contextmanager
def damage_named(uri: str) -> Iterator[None]:
    """Storage reports its own faults, so what is left comes of the file's content."""
    try:
        yield
    except FileNotFoundError as error:
        raise limits.refusal(f"no dataset file at {uri}") from error
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise limits.refusal(f"{uri} is damaged or cut short: {error}") from error


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")
        self.consumed = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        self.consumed += count
        return count


def _peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = next(chunks, b"")
    return first[:_HEAD], chain([first], chunks)


def _unpacked(uri: str, chunks: Iterator[bytes], *, zstd: bool) -> Iterator[bytes]:
    packed = _Joined(chunks)
    stream: IO[bytes] | gzip.GzipFile
    if zstd:
        import pyarrow  # Slow to import.

        stream = pyarrow.CompressedInputStream(packed, "zstd")
    else:
        stream = gzip.GzipFile(fileobj=packed)
    total, most = 0, limits.EXPANSION["zstd" if zstd else "gzip"]
    while block := stream.read(_BLOCK):
        total += len(block)
        if total > max(limits.FREE_EXPANSION, most * packed.consumed):
            raise limits.refusal(
                f"{uri} unpacks to more than {most:,} times its size, as a "
                "decompression bomb does. If it is sound, unpack it first"
            )
        yield block
