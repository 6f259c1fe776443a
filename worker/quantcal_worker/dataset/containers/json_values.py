"""JSON in any layout: an array, objects over several lines each, or else JSON Lines.

The standard decoder runs over a moving window. A streaming parser would give no line numbers,
and would differ from JSON Lines on NaN, large numbers and broken characters.
"""

import json
import re
from collections.abc import Iterator

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.containers import lines
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.containers.text_file import TextFile
from quantcal_worker.errors import StageError

_WINDOW = 2**20
_LONGEST_WORD = 16
"""A failure this near the window's end may be a word that is cut, such as -Infinity."""
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_decode = json.JSONDecoder(strict=False).raw_decode


def rows(file: TextFile, column: str | None) -> Iterator[Row]:
    head = file.head.lstrip()
    if head.startswith("["):
        return _array(_Window(file))
    return _sequence(_Window(file)) if _ignores_lines(head) else lines.json_rows(file, column)


def _ignores_lines(head: str) -> bool:
    line = head.partition("\n")[0].rstrip()
    try:
        end = _decode(head)[1]
    except (ValueError, RecursionError):
        return line == "{"
    return end > len(line) or line[end:].lstrip().startswith((",", "{"))


def _sequence(window: "_Window") -> Iterator[Row]:
    while window.peek():
        yield window.row()


def _array(window: "_Window") -> Iterator[Row]:
    window.peek()
    window.skip(1)
    while (sign := window.peek()) != "]":
        if not sign:
            raise window.refusal("the array is not closed, so the file is cut short")
        yield window.row()
    window.skip(1)
    if window.peek():
        raise window.refusal("more follows the array. A file holds one array, or one object a row")


class _Window:
    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._text = ""
        self._at = 0
        self._line = 1
        self._rows = 0

    def peek(self) -> str:
        """Moves to the next value, and gives its first character. At the end there is none."""
        while True:
            gap = _BETWEEN.match(self._text, self._at)
            assert gap
            self.skip(gap.end() - self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def skip(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def row(self) -> Row:
        self._rows += 1
        text = self._value()
        # The whole array may be on one line.
        row = Row(self._file.uri, f"line {self._line}, row", self._rows, text, lines.parse_json)
        self.skip(len(text))
        return row

    def refusal(self, problem: str) -> StageError:
        return limits.refusal(f"{self._file.uri}, line {self._line}: {problem}")

    def _value(self) -> str:
        while True:
            try:
                end = _decode(self._text, self._at)[1]
                return self._text[self._at : end]
            except json.JSONDecodeError as error:
                cut = "Unterminated" in error.msg or len(self._text) - error.pos < _LONGEST_WORD
                if not (cut and self._extend()):
                    self.skip(error.pos - self._at)
                    problem = f"row {self._rows} is {lines.not_json(error)}"
                    raise self.refusal(f"{problem}, and hides where the next begins") from error
            except RecursionError:
                raise self.refusal(limits.TOO_DEEP) from None
            except ValueError as error:
                raise self.refusal(str(error)) from error

    def _extend(self) -> bool:
        held = len(self._text) - self._at
        if held > limits.ROW_SIZE:
            raise self.refusal(limits.ROW_TOO_LARGE)
        if more := self._file.read(min(max(_WINDOW, held), limits.ROW_SIZE + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
