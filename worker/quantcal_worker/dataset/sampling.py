"""Decides the order in which rows are used, which never depends on how many are asked for."""

import heapq
import random
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import TypeVar

from quantcal_worker.dataset.readers.row import Row

T = TypeVar("T")


def in_order(
    rows: Callable[[], Iterator[Row]], seed: int | None, expected: int, read: Callable[[Row], T]
) -> Iterator[T]:
    """Yields `read(row)` for each row, in the order of use.

    With a seed, each row draws a number and the lowest go first. A pass over the files keeps
    only the `expected` lowest, and another follows if more are taken.
    """
    if seed is None:
        yield from map(read, rows())
        return
    last = (-1.0, 0)
    while True:
        # random() is the one method whose sequence Python promises to keep.
        draw = random.Random(seed).random
        drawn = ((draw(), position, row) for position, row in enumerate(rows()))
        chosen = heapq.nsmallest(expected, (each for each in drawn if each[:2] > last))
        keys = [each[:2] for each in chosen]
        # Rows are read in file order and then released, so that Parquet holds one batch at a time.
        chosen.sort(key=itemgetter(1), reverse=True)
        results = {}
        while chosen:
            _, position, row = chosen.pop()
            results[position] = read(row)
        yield from (results.pop(position) for _, position in keys)
        if len(keys) < expected:
            return
        last, expected = keys[-1], 4 * expected
