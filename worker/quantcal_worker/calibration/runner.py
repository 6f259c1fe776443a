"""Runs units on one rank in this process or on Ray actors, and shows their progress."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from quantcal_worker.calibration.dispatch import dispatch
from quantcal_worker.calibration.progress_server import serve_progress
from quantcal_worker.calibration.rank import Rank
from quantcal_worker.calibration.throughput import ThroughputMeter
from quantcal_worker.calibration.units import AnyUnit, unfinished
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.cluster import joined_cluster, private_cluster
from quantcal_worker.plan.types import Plan
from quantcal_worker.workspace.context import JobContext


@contextmanager
def track_progress(plan: Plan, units: list[AnyUnit], port: int | None) -> Iterator[ThroughputMeter]:
    """Shows the progress through `units` on the terminal, and serves it on `port` if given."""
    left = {unit.index for unit in units}
    stored = sum(unit.tokens for unit in plan.units if unit.index not in left)
    total = stored + sum(unit.tokens for unit in units)
    with progress.track("Calibrating tokens", total, stored) as advance:
        meter = ThroughputMeter(plan.summary.samples, units, time.monotonic, advance)
        with serve_progress(port, lambda: meter.progress) if port else nullcontext():
            yield meter


def run_in_process(rank: Rank, units: list[AnyUnit], meter: ThroughputMeter) -> None:
    rank.start()
    with closing(rank.replica):
        for unit in units:
            meter.start(unit)
            rank.run(unit, partial(meter.advance, unit))
            meter.finish(unit)
        rank.flush()


def run_on_ray(
    rank_class: type[Rank],
    job: JobContext,
    units: list[AnyUnit],
    meter: ThroughputMeter,
    address: str | None,
    wait_for_nodes: int,
) -> None:
    """Joins the cluster at `address`, or without an address starts one on this machine."""
    parallelism, device = job.spec.parallelism, job.plan.engine.device
    if address:
        cluster = joined_cluster(address)
    else:
        # One machine is one node, so there is nothing to spread over.
        parallelism = parallelism.replace(placement_strategy="PACK")
        cluster = private_cluster(cpus=parallelism.data_parallel * parallelism.tensor_parallel)
    try:
        with cluster:
            # The cluster has now set the variables that Ray reads when it is imported.
            from quantcal_worker.distributed.actor_pool import RayActorPool

            pool = RayActorPool(rank_class, (job,), parallelism, device, wait_for_nodes)
            dispatch(units, pool, partial(unfinished, job.work), meter)
    except StageError as error:
        error.progressed = len(unfinished(job.work, units)) < len(units)
        raise
