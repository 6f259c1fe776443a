"""What every container yields."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    """Not parsed yet, since a seeded sample passes over most rows."""

    uri: str
    unit: str
    number: int
    raw: Any
    parse: Callable[[Any], dict[str, Any]]
    """From `raw` to the fields. It raises ValueError for a bad row."""

    @property
    def place(self) -> str:
        return f"{self.uri}, {self.unit} {self.number}"
