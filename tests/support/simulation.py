"""Simulates a pool of ranks on a simulated clock, for the pure dispatch logic."""

import heapq

from quantcal_worker.calibration.dispatch import dispatch
from quantcal_worker.calibration.throughput import ThroughputMeter
from quantcal_worker.distributed.events import RankEvent, RankFailure, UnitProgress

KILLED = RankFailure("killed")


class SimulatedPool:
    """`speeds` is in tokens a second. `dies_in` maps a rank to the runs, from 1, that kill it.

    With `slow_storage` a unit is stored only when its rank next reports. A lost rank is back
    after `back_in` seconds, if that is given.
    """

    def __init__(self, speeds, dies_in=None, slow_storage=False, back_in=None, failure=KILLED):
        self.expects_nodes, self._back_in, self._failure = back_in is not None, back_in, failure
        self.launched = []
        self._slow_storage, self._storing = slow_storage, {}
        self.size = len(speeds)
        self.now = 0.0
        self.busy = [0.0] * self.size
        self.started, self.moves = [], []
        self._halves = {}
        self.stored = set()
        self._speeds, self._dies_in = speeds, dies_in or {}
        self._runs = [0] * self.size
        self._events = [(0.0, rank, None, None) for rank in range(self.size)]

    def work_through(self, units):
        """Returns the progress after each unit."""
        seen = []
        samples = sum(len(unit.lengths) for unit in units)

        class Recording(ThroughputMeter):
            def finish(self, unit):
                before = self.progress
                super().finish(unit)
                if self.progress is not before:
                    seen.append(self.progress)

        meter = Recording(samples, units, lambda: self.now, self.moves.append)
        dispatch(units, self, lambda us: [u for u in us if u.index not in self.stored], meter)
        return seen

    def launch(self, rank):
        self.launched.append(rank)
        self._storing.pop(rank, None)
        heapq.heappush(self._events, (self.now + self._back_in, rank, None, None))

    def run(self, rank, unit):
        self.started.append(unit.index)
        self._runs[rank] += 1
        self._halves[rank] = unit.tokens // 2
        seconds = unit.tokens / self._speeds[rank]
        self.busy[rank] += seconds
        failure = self._failure if self._runs[rank] in self._dies_in.get(rank, ()) else None
        heapq.heappush(self._events, (self.now + seconds, rank, unit.index, failure))

    def flush(self, rank):
        heapq.heappush(self._events, (self.now, rank, None, None))

    def next_event(self, on_progress):
        self.now, rank, index, failure = heapq.heappop(self._events)
        if index is not None:
            on_progress(UnitProgress(rank, self._halves[rank]))
        if not failure:
            earlier, self._storing[rank] = self._storing.get(rank), index
            self.stored |= {earlier if self._slow_storage else index} - {None}
        return RankEvent(rank, failure)
