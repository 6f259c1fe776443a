"""The ranks as Ray actors, each in its own placement group. Nothing here waits without a limit."""

import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantcal_api.outcome import Cause, ExitCode
from quantcal_api.spec import Spec
from quantcal_worker.engine import environment
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Plan, Unit
from quantcal_worker.ranks.dispatch import Report
from quantcal_worker.ranks.placement import place
from quantcal_worker.ranks.rank import Rank, fetch_model

PLACEMENT_SECONDS = 120
PROCESS_SECONDS = 300
START_SECONDS = 4 * 3600
"""Starting may include fetching hundreds of gigabytes."""
UNIT_SECONDS = {"cuda": 15 * 60, "cpu": 6 * 3600}


@dataclass(frozen=True)
class _Call:
    reference: Any
    allowed: float
    deadline: float


class _RayRank(Rank):
    def start_in(self, group: Any) -> None:
        spans_bundles = group.bundle_count > 1
        if spans_bundles:
            # vLLM's workers load from one path, so each of their nodes needs the model there.
            nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
            one_on_each = {node: bundle for bundle, node in nodes.items()}.values()
            fetch = ray.remote(num_cpus=0, max_calls=1)(fetch_model)
            folders = ray.get(
                [
                    fetch.options(
                        scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)
                    ).remote(self.spec, self.plan)
                    for bundle in one_on_each
                ]
            )
            if len(set(folders)) > 1:
                raise StageError(
                    Cause.INVALID_PARALLELISM,
                    f"the nodes of one replica keep the model at {min(folders)} and "
                    f"{max(folders)}: give them the same QUANTCAL_CACHE_DIR",
                )
        self.start(spans_bundles=spans_bundles)


class RayCrew:
    def __init__(self, spec: Spec, plan: Plan, wait_for_nodes: int) -> None:
        parallelism, device = spec.parallelism, plan.engine.device
        self.size = parallelism.data_parallel
        self._unit_seconds = parallelism.unit_timeout_seconds or UNIT_SECONDS[device]
        self._calls: dict[int, _Call] = {}

        resource, sizes = _await_nodes(spec, plan, wait_for_nodes)
        bundles = [{resource: size} for size in sizes]
        groups = [
            ray.util.placement_group(bundles, parallelism.placement_strategy)
            for _ in range(self.size)
        ]
        _await_placement(groups, resource)

        # Where vLLM starts an actor for each device, ours must leave the devices to those.
        held = {"CPU": 0, "GPU": 0} | (bundles[0] if len(bundles) == 1 else {})
        self._actors = [
            ray.remote(_RayRank)
            .options(
                num_cpus=held["CPU"],
                num_gpus=held["GPU"],
                # vLLM hands this on to its own actors, which import it before they hear from us.
                runtime_env={"env_vars": environment.variables(device)},
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    group, placement_group_bundle_index=0, placement_group_capture_child_tasks=True
                ),
            )
            .remote(spec, plan)
            for group in groups
        ]
        _await_processes(self._actors)
        for rank, actor in enumerate(self._actors):
            self._expect(rank, actor.start_in.remote(groups[rank]), START_SECONDS)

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
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if isinstance(cause, StageError) and cause.cause.exit_code is ExitCode.FINAL:
                raise cause from None
            return self._lose(rank, " ".join(str(cause).split())[:600])
        return Report(rank)

    def _expect(self, rank: int, reference: Any, seconds: float) -> None:
        self._calls[rank] = _Call(reference, seconds, time.monotonic() + seconds)

    def _lose(self, rank: int, why: str) -> Report:
        ray.kill(self._actors[rank])
        return Report(rank, loss=why)


def _await_nodes(spec: Spec, plan: Plan, seconds: int) -> tuple[str, list[int]]:
    """Whoever gives us time to wait expects nodes to come, so a shortage is then a fault."""
    deadline = time.monotonic() + seconds
    while True:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            return place(spec.parallelism, nodes, plan.engine.device)
        except StageError as error:
            if not seconds:
                raise
            if time.monotonic() > deadline:
                raise StageError(Cause.WORKER_FAULT, f"after {seconds} s, {error}") from error
        time.sleep(1)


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
