"""Defines `Row`, which every reader yields."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    """A row is parsed only when it is used, because a seeded sample passes over most rows."""

    uri: str
    unit: str
    """What `number` counts in the file: "line" or "row"."""
    number: int
    raw: Any
    parse: Callable[[Any], dict[str, Any]]
    """The function that turns `raw` into the row's fields. It raises ValueError for a bad row."""

    @property
    def place(self) -> str:
        return f"{self.uri}, {self.unit} {self.number}"
