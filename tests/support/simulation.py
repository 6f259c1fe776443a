"""A crew of simulated ranks on a simulated clock, for the pure dispatch logic."""

import heapq

from quantcal_worker.ranks.dispatch import Report, dispatch


class SimulatedCrew:
    """`speeds` is in tokens a second. `dies_in` maps a rank to the run, from 1, that kills it.

    With `slow_storage` a unit is stored only when its rank next reports.
    """

    def __init__(self, speeds, dies_in=None, slow_storage=False):
        self._slow_storage, self._storing = slow_storage, {}
        self.size = len(speeds)
        self.now = 0.0
        self.busy = [0.0] * self.size
        self.started = []
        self.stored = set()
        self._speeds, self._dies_in = speeds, dies_in or {}
        self._runs = [0] * self.size
        self._events = [(0.0, rank, None, None) for rank in range(self.size)]

    def work_through(self, units):
        done = []
        dispatch(units, self, lambda us: [u for u in us if u.index not in self.stored], done.append)
        return done

    def run(self, rank, unit):
        self.started.append(unit.index)
        self._runs[rank] += 1
        seconds = unit.tokens / self._speeds[rank]
        self.busy[rank] += seconds
        loss = "killed" if self._runs[rank] == self._dies_in.get(rank) else None
        heapq.heappush(self._events, (self.now + seconds, rank, unit.index, loss))

    def flush(self, rank):
        heapq.heappush(self._events, (self.now, rank, None, None))

    def next_report(self):
        self.now, rank, index, loss = heapq.heappop(self._events)
        if not loss:
            earlier, self._storing[rank] = self._storing.get(rank), index
            self.stored |= {earlier if self._slow_storage else index} - {None}
        return Report(rank, loss)
