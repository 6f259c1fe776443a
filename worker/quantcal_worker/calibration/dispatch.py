"""Hands units to the ranks until all are stored, and decides which failed ranks are restarted.

This module is pure logic over `ActorPool`, which `distributed.actor_pool` implements on Ray.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Protocol

from quantcal_api.outcome import Cause
from quantcal_worker.calibration.throughput import ThroughputMeter
from quantcal_worker.calibration.units import AnyUnit
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.events import RankEvent, RankFailure, UnitProgress

_MAX_RESTARTS = 2
"""A rank that fails again after this many restarts, with no unit stored, is not restarted."""


class ActorPool(Protocol):
    size: int
    expects_nodes: bool
    """Whether a lost node will be replaced."""

    def run(self, rank: int, unit: AnyUnit) -> None: ...

    def flush(self, rank: int) -> None: ...

    def launch(self, rank: int) -> None:
        """Starts the rank without waiting for it. An event tells when it is ready."""

    def next_event(self, on_progress: Callable[[UnitProgress], None]) -> RankEvent:
        """Waits for the next event, and meanwhile passes on the progress of running units."""


def dispatch(
    units: Sequence[AnyUnit],
    pool: ActorPool,
    unfinished: Callable[[Sequence[AnyUnit]], list[AnyUnit]],
    meter: ThroughputMeter,
) -> None:
    """Runs every unit. A rank stores one unit while it runs the next.

    `unfinished` returns the given units that storage lacks. Only storage knows how far a failed
    rank got.
    """
    # The longest units go first, so that the ranks end together.
    waiting = deque(sorted(units, key=lambda unit: -unit.tokens))
    running: dict[int, AnyUnit] = {}
    storing: dict[int, AnyUnit] = {}
    idle: list[int] = []
    restarts = _RestartPolicy(pool)

    def on_progress(update: UnitProgress) -> None:
        meter.advance(running[update.rank], update.tokens)

    while waiting or running or storing:
        event = pool.next_event(on_progress)
        stored, ran = storing.pop(event.rank, None), running.pop(event.rank, None)
        if event.failure:
            idle = [rank for rank in idle if rank != event.rank]
            if ran:
                meter.abandon(ran)
            in_hand = [unit for unit in (stored, ran) if unit]
            waiting.extendleft(lost := unfinished(in_hand))
            if len(lost) < len(in_hand):
                restarts.record_success(event.rank)
            if waiting or running or storing:
                restarts.record_failure(event.rank, event.failure)
        else:
            idle.append(event.rank)
            if stored:
                restarts.record_success(event.rank)
            if ran:
                storing[event.rank] = ran
                meter.finish(ran)

        for rank in list(idle):
            if waiting:
                running[rank] = waiting.popleft()
                meter.start(running[rank])
                pool.run(rank, running[rank])
            elif rank in storing:
                pool.flush(rank)
            else:
                continue
            idle.remove(rank)


class _RestartPolicy:
    """Restarts a failed rank if its node will be replaced. Raises when no rank is left."""

    def __init__(self, pool: ActorPool) -> None:
        self._pool = pool
        self._restarts: Counter[int] = Counter()
        self._abandoned: list[RankFailure] = []

    def record_success(self, rank: int) -> None:
        self._restarts[rank] = 0

    def record_failure(self, rank: int, failure: RankFailure) -> None:
        is_permanent = failure.cannot_start or self._restarts[rank] == _MAX_RESTARTS
        if self._pool.expects_nodes and not is_permanent:
            progress.warn(f"rank {rank} is lost, and will be started again: {failure.reason}")
            self._restarts[rank] += 1
            self._pool.launch(rank)
            return
        self._abandoned.append(failure)
        if len(self._abandoned) == self._pool.size:
            raise _every_rank_failed(self._abandoned)
        progress.warn(f"rank {rank} is lost, and the others go on: {failure.reason}")


def _every_rank_failed(failures: Sequence[RankFailure]) -> StageError:
    if out_of_memory := [failure for failure in failures if failure.out_of_memory]:
        return StageError(
            Cause.OUT_OF_MEMORY,
            "a node ran out of memory (not the GPU's): give the workers more, in "
            f"spec.pods.calibrate.resources. Ray said: {out_of_memory[-1].reason}",
        )
    return StageError(
        Cause.WORKER_FAULT, f"every rank is lost. The last error: {failures[-1].reason}"
    )
