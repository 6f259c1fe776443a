"""The ranks as Ray actors, each in its own placement group. Nothing here waits without a limit."""

import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantcal_api.outcome import Cause, ExitCode
from quantcal_api.spec import Spec
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Plan, Unit
from quantcal_worker.ranks.dispatch import Report
from quantcal_worker.ranks.placement import bundle_sizes
from quantcal_worker.ranks.rank import Rank

PLACEMENT_SECONDS = 120
PROCESS_SECONDS = 300
START_SECONDS = 4 * 3600
"""Starting may include fetching hundreds of gigabytes."""
UNIT_SECONDS = {"cuda": 15 * 60, "cpu": 6 * 3600}

RESOURCES = {"cuda": "GPU", "cpu": "CPU"}


@dataclass(frozen=True)
class _Call:
    reference: Any
    allowed: float
    deadline: float


class RayCrew:
    def __init__(self, spec: Spec, plan: Plan) -> None:
        parallelism, device = spec.parallelism, plan.engine.device
        self.size = parallelism.data_parallel
        self._unit_seconds = parallelism.unit_timeout_seconds or UNIT_SECONDS[device]
        self._calls: dict[int, _Call] = {}

        resource = RESOURCES[device]
        nodes = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
        sizes = bundle_sizes(parallelism, nodes, resource)
        bundles = [{resource: size} for size in sizes]
        groups = [
            ray.util.placement_group(bundles, parallelism.placement_strategy)
            for _ in range(self.size)
        ]
        _await_placement(groups, resource)

        # Where vLLM starts an actor for each device, ours must leave the devices to those.
        spans_bundles = len(sizes) > 1
        held = {"CPU": 0, "GPU": 0} | ({} if spans_bundles else bundles[0])
        self._actors = [
            ray.remote(Rank)
            .options(
                num_cpus=held["CPU"],
                num_gpus=held["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    group,
                    placement_group_bundle_index=0,
                    placement_group_capture_child_tasks=True,
                ),
            )
            .remote(spec, plan)
            for group in groups
        ]
        _await_processes(self._actors)
        for rank, actor in enumerate(self._actors):
            self._expect(rank, actor.start.remote(spans_bundles=spans_bundles), START_SECONDS)

    def run(self, rank: int, unit: Unit) -> None:
        self._expect(rank, self._actors[rank].run.remote(unit), self._unit_seconds)

    def flush(self, rank: int) -> None:
        self._expect(rank, self._actors[rank].flush.remote(), self._unit_seconds)

    def next_report(self) -> Report:
        soonest = min(self._calls, key=lambda rank: self._calls[rank].deadline)
        ranks = {call.reference: rank for rank, call in self._calls.items()}
        patience = max(0, self._calls[soonest].deadline - time.monotonic())
        done, _ = ray.wait(list(ranks), timeout=patience)
        if not done:
            return self._lose(soonest, f"no answer in {self._calls.pop(soonest).allowed} s")
        rank = ranks[done[0]]
        try:
            ray.get(self._calls.pop(rank).reference)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, StageError) and cause.cause.exit_code is ExitCode.FINAL:
                raise cause from None
            return self._lose(rank, " ".join(str(cause).split())[:600])
        return Report(rank)

    def _expect(self, rank: int, reference: Any, seconds: float) -> None:
        self._calls[rank] = _Call(reference, seconds, time.monotonic() + seconds)

    def _lose(self, rank: int, why: str) -> Report:
        ray.kill(self._actors[rank])
        return Report(rank, loss=why)


def _await_placement(groups: list[Any], resource: str) -> None:
    deadline = time.monotonic() + PLACEMENT_SECONDS
    placed = sum(group.wait(max(1, deadline - time.monotonic())) for group in groups)
    if placed < len(groups):
        free = ray.available_resources().get(resource, 0)
        raise StageError(
            Cause.WORKER_FAULT,
            f"Ray placed {placed} of {len(groups)} replicas in {PLACEMENT_SECONDS} s: other work "
            f"holds the cluster's {resource}s, of which {free:g} are free",
        )


def _await_processes(actors: list[Any]) -> None:
    """Ray restarts a process that crashes on start-up for ever, and tells nobody."""
    greetings = [actor.__ray_ready__.remote() for actor in actors]
    _, silent = ray.wait(greetings, num_returns=len(actors), timeout=PROCESS_SECONDS)
    if silent:
        raise StageError(
            Cause.WORKER_FAULT,
            f"{len(silent)} of Ray's worker processes did not start in {PROCESS_SECONDS} s: "
            "see raylet.err in the nodes' Ray logs",
        )
