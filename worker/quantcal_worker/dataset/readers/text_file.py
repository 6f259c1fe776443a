"""Opens a dataset's file as text, within the limits on a row's size and on decompression."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import webencodings

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.files import DataFile, compression_by_name

_BLOCK = 2**18


class TextFile:
    """A text file can be read once, with either `read` or `lines`."""

    def __init__(self, file: DataFile) -> None:
        self.uri = file.uri
        chunks = file.stream()
        if compression := compression_by_name(file.uri):
            chunks = _decompressed(file.uri, chunks, compression)
        stream = io.BufferedReader(ChunkStream(chunks), _BLOCK)
        head, encoding = webencodings.decode(stream.peek(), "utf-8")
        self.head: str = head
        """The start of the text, which looking at does not consume."""
        if "\0" in head[:16] or head[:512].count("\0") > 64:
            raise limits.refusal(
                f"{self.uri} is not UTF-8 text, nor UTF-16 with a byte order mark: save it as "
                "UTF-8, or if it is compressed with gzip or zstd, end its name in .gz or .zst"
            )
        if head.startswith("version https://git-lfs"):
            raise limits.refusal(f"{self.uri} is a Git LFS pointer: run git lfs pull")
        # An undecodable byte is kept, so that `check_encoding` can name the row that holds it.
        self._text = io.TextIOWrapper(stream, encoding.codec_info.name, "surrogateescape")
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
            # Files that were concatenated have a byte order mark at the start of each part.
            yield line.removeprefix("\ufeff")


def check_encoding(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the row is not UTF-8 text: save the file as UTF-8") from None
    return text


@contextmanager
def reporting_damage(uri: str) -> Iterator[None]:
    """Blames an I/O error on the file's content, since storage raises StageError for its own."""
    try:
        yield
    except FileNotFoundError as error:
        raise limits.refusal(f"there is no dataset file at {uri}") from error
    except (OSError, UnicodeError) as error:
        raise limits.refusal(f"{uri} is damaged, cut short or misnamed: {error}") from error


class ChunkStream(io.RawIOBase):
    """A file object that reads from chunks of bytes, none of which may be empty."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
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


def _decompressed(uri: str, chunks: Iterator[bytes], compression: str) -> Iterator[bytes]:
    import pyarrow  # Slow to import.

    compressed = ChunkStream(chunks)
    stream = pyarrow.CompressedInputStream(compressed, compression)
    total, most = 0, limits.EXPANSION[compression]
    while block := stream.read(_BLOCK):
        total += len(block)
        if total > max(limits.FREE_EXPANSION, most * compressed.consumed):
            raise limits.refusal(
                f"{uri} expands to more than {most:,} times its size, as a "
                "decompression bomb does. If it is sound, decompress it first"
            )
        yield block
