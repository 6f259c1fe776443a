"""Groups items in order under a budget: samples into batches, tensors into files."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def spans(total: int, step: int) -> Iterator[range]:
    """Cuts `range(total)` into ranges of at most `step` numbers."""
    return (range(start, min(start + step, total)) for start in range(0, total, step))


def pack(
    items: Iterable[Item], size: Callable[[Item], int], budget: int, most: int | None = None
) -> Iterator[list[Item]]:
    """Yields groups within the budget. An item that exceeds it is a group of its own."""
    group: list[Item] = []
    used = 0
    for item in items:
        if group and (used + size(item) > budget or len(group) == most):
            yield group
            group, used = [], 0
        group.append(item)
        used += size(item)
    if group:
        yield group
