"""Finds the start that a row shares with another, such as a system prompt, for the gate to skip.

A shared start is no evidence: its repeats give the same predictions, and calibration may have seen
it. Nor is a model ever asked to write it. Granite cannot even predict its own template's header.

The rows are `Sample.tagged`, so those about different pictures part at the picture's first token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Final

import numpy as np

from quantcal_worker.dataset.sample import TokenIds

_SHORTEST: Final = 16
"""Rows of ordinary text may share a few tokens by chance."""


class SharedStarts:
    def __init__(self, calibrated: Iterable[TokenIds] = ()) -> None:
        self._calibrated = _sorted(calibrated)

    def of(self, rows: Sequence[TokenIds]) -> list[int]:
        """Returns, for each row, how many of its first tokens a different row starts with too."""
        others = (self._calibrated, _sorted(rows))
        lengths = (max(_longest_shared(row, each) for each in others) for row in rows)
        return [length if length >= _SHORTEST else 0 for length in lengths]

    def judged(self, rows: Sequence[TokenIds]) -> int:
        """Counts the text tokens that the gate judges. A row's first token is never predicted."""
        starts = zip(rows, self.of(rows), strict=True)
        return sum(int(np.count_nonzero(row[max(n, 1) :] >= 0)) for row, n in starts)


def _sorted(rows: Iterable[TokenIds]) -> list[bytes]:
    return sorted(row.tobytes() for row in rows)


def _longest_shared(row: TokenIds, others: list[bytes]) -> int:
    """Returns the longest start shared with any of the sorted rows, which is with a neighbour."""
    key, longest = row.tobytes(), 0
    before, after = bisect_left(others, key), bisect_right(others, key)
    for content in others[max(before - 1, 0) : before] + others[after : after + 1]:
        other = np.frombuffer(content, row.dtype)[: len(row)]
        differences = np.flatnonzero(row[: len(other)] != other)
        longest = max(longest, int(differences[0]) if len(differences) else len(other))
    return longest
