"""Computes the next results in threads while the caller uses one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    work: Callable[[_Item], _Result],
    items: Iterable[_Item],
    *,
    threads: int,
    most: int,
    size: Callable[[_Item], int] = lambda _: 1,
) -> Generator[_Result, None, None]:
    """Yields the results in order. The sizes of the items under way add up to at most `most`.

    A larger item runs alone.
    """
    ahead: deque[tuple[Future[_Result], int]] = deque()
    size_ahead = 0
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            while ahead and size_ahead + size(item) > most:
                size_ahead -= ahead[0][1]
                yield ahead.popleft()[0].result()
            size_ahead += size(item)
            ahead.append((pool.submit(work, item), size(item)))
        while ahead:
            yield ahead.popleft()[0].result()


def made_ahead(items: Iterable[_Item], most: int) -> Generator[_Item, None, None]:
    """Yields the items, none of which may be None, while a thread makes the next `most`."""
    source = repeat(iter(items))
    with closing(map_ahead(lambda each: next(each, None), source, threads=1, most=most)) as made:
        while (item := next(made)) is not None:
            yield item
