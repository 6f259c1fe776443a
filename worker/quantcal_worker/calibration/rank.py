"""A data-parallel rank runs units on its replica, and stores the result of each.

The same class runs as a Ray actor and, when DP is 1, in the main process.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from quantcal_api.locations import VERIFIES_ELSEWHERE_VARIABLE
from quantcal_worker.calibration.checks import check_sites, check_unit, without_idle_modules
from quantcal_worker.calibration.units import AnyUnit
from quantcal_worker.engine import environment
from quantcal_worker.engine.arguments import to_calibrate
from quantcal_worker.engine.cuda_toolkit import check_toolkit
from quantcal_worker.engine.devices import require_driver
from quantcal_worker.engine.gpu_capability import check_gpu_can_serve
from quantcal_worker.model.arriving import ArrivingModel
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.plan.types import Unit
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import merge
from quantcal_worker.workspace.context import JobContext

if TYPE_CHECKING:
    from quantcal_worker.engine.replica import Replica, Result


def fetch_model(job: JobContext) -> AbstractContextManager[ArrivingModel]:
    """Begins to fetch the model onto this node, after checking that the node can run it."""
    source, plan = job.open_source(), job.plan
    if plan.engine.device == "cuda":
        require_driver()
        check_toolkit(source.config)
    return source.arriving(weights=not plan.engine.dummy_weights)


class Rank:
    replica: "Replica"
    _is_tested = True

    def __init__(self, job: JobContext) -> None:
        self.job, self.spec, self.plan, self._work = job, job.spec, job.plan, job.work
        self._background = ThreadPoolExecutor(max_workers=1)
        self._storing: Future[None] | None = None

    def start_in(self, group: Any) -> None:
        """Starts the rank as a Ray actor, inside its placement group."""
        from quantcal_worker.distributed.nodes import arriving_on_each_node

        with arriving_on_each_node(group, partial(fetch_model, self.job)) as model:
            self.load(model, spans_bundles=group.bundle_count > 1)

    def start(self) -> None:
        with fetch_model(self.job) as model:
            self.load(model, spans_bundles=False)

    def load(self, model: ArrivingModel, *, spans_bundles: bool) -> None:
        environment.configure(self.plan.engine.device)
        from quantcal_worker.engine.eval_engine import compute_capability
        from quantcal_worker.engine.replica import Replica

        if VERIFIES_ELSEWHERE_VARIABLE not in os.environ:
            check_gpu_can_serve(self.spec, self.plan, compute_capability())
        folder = model.wait_until_loadable()
        config = ModelConfig.read(folder)
        self._is_tested = config.is_tested_architecture
        arguments = to_calibrate(self.spec, self.plan, folder, spans_bundles=spans_bundles)
        self.replica = Replica(arguments, self.plan.engine)

    def run(self, unit: AnyUnit, on_step: Callable[[int], None] = lambda _: None) -> None:
        for tokens in self.run_in_steps(unit):
            on_step(tokens)

    def run_in_steps(self, unit: AnyUnit) -> Iterator[int]:
        """Runs a unit, and yields its tokens so far after each step of the engine.

        When this ends, every earlier unit is stored. This unit is stored while the next one runs.
        """
        if isinstance(unit, Unit):
            results = yield from self.replica.run(unit, self._work.read_samples(unit))
            store = partial(self._store, unit, results)
        else:
            store = partial(unit.store, unit.measure(self.replica.without_hooks()))
        self._wait_for_store()
        self._storing = self._background.submit(store)

    def flush(self) -> None:
        """Waits until the last unit is stored, and raises whatever running or storing it raised."""
        self.replica.finish()
        self._wait_for_store()

    def _wait_for_store(self) -> None:
        storing, self._storing = self._storing, None
        if storing:
            storing.result()

    def _store(self, unit: Unit, results: list["Result"]) -> None:
        ranks = (codec.decode(each) if isinstance(each, bytes) else each() for each in results)
        statistics = reduce(merge, ranks)
        if not self._is_tested:
            statistics = without_idle_modules(statistics, self.plan.needed_sites)
        check_sites(statistics, self.plan.needed_sites)
        check_unit(statistics, unit)
        self._work.write_partial(unit, statistics)
