"""Hands out units until all are stored. `crew` does the same protocol over Ray."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from quantcal_api.outcome import Cause
from quantcal_worker import progress
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Unit


@dataclass(frozen=True)
class Report:
    """A rank has started, or done what it was last sent, or is lost."""

    rank: int
    loss: str | None = None


class Crew(Protocol):
    size: int

    def run(self, rank: int, unit: Unit) -> None: ...

    def flush(self, rank: int) -> None: ...

    def next_report(self) -> Report: ...


def dispatch(
    units: Sequence[Unit],
    crew: Crew,
    unfinished: Callable[[Sequence[Unit]], list[Unit]],
    on_done: Callable[[Unit], None],
) -> None:
    """`unfinished` asks storage, which alone knows how far a lost rank got."""
    # Longest first, so that the ranks end together.
    waiting = deque(sorted(units, key=lambda unit: -unit.tokens))
    running: dict[int, Unit] = {}
    storing: dict[int, Unit] = {}
    idle: list[int] = []
    reported: set[int] = set()
    alive = crew.size

    while waiting or running or storing:
        report = crew.next_report()
        stored, ran = storing.pop(report.rank, None), running.pop(report.rank, None)
        if report.loss:
            alive -= 1
            if not alive:
                raise StageError(Cause.WORKER_FAULT, f"every rank is lost. The last: {report.loss}")
            progress.warn(f"rank {report.rank} is lost, and the others go on: {report.loss}")
            waiting.extendleft(unfinished([unit for unit in (stored, ran) if unit]))
        else:
            idle.append(report.rank)
            if ran:
                storing[report.rank] = ran
                if ran.index not in reported:
                    reported.add(ran.index)
                    on_done(ran)

        for rank in list(idle):
            if waiting:
                running[rank] = waiting.popleft()
                crew.run(rank, running[rank])
            elif rank in storing:
                crew.flush(rank)
            else:
                continue
            idle.remove(rank)
