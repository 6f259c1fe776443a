"""Lets a rank run verification's measurements of the source as it runs the plan's own units."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from quantcal_worker.plan.types import Unit
from quantcal_worker.workspace.work import WorkDir

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


class EvalUnit(Protocol):
    """A measurement of the source for verification, which is made with the hooks off.

    `verification.source_units` implements it.
    """

    @property
    def index(self) -> int: ...

    @property
    def tokens(self) -> int: ...

    def is_stored(self) -> bool: ...

    def measure(self, engine: "EvalEngine") -> Mapping[str, bytes]: ...

    def store(self, results: Mapping[str, bytes]) -> None: ...


AnyUnit = Unit | EvalUnit


def samples_in(unit: AnyUnit) -> int:
    """Returns the number of calibration samples that a unit runs."""
    return len(unit.lengths) if isinstance(unit, Unit) else 0


def unfinished(work: WorkDir, units: Sequence[AnyUnit]) -> list[AnyUnit]:
    """Returns the units whose results storage lacks."""
    planned = work.unfinished([unit for unit in units if isinstance(unit, Unit)])
    return [*planned, *(u for u in units if not isinstance(u, Unit) and not u.is_stored())]
