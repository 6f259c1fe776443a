"""Runs each rank as a Ray actor in a placement group of its own.

Each rank moves through `_State` by itself, and one loop waits for all, so none delays another.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantcal_api.locations import REPLICA_LABEL
from quantcal_api.outcome import Cause, ExitCode
from quantcal_api.spec import Parallelism
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import one_line
from quantcal_worker.distributed.events import RankEvent, RankFailure, UnitProgress
from quantcal_worker.distributed.placement import align, place
from quantcal_worker.engine import environment
from quantcal_worker.engine.failures import KILLED_FOR_MEMORY
from quantcal_worker.plan.types import Device

PLACEMENT_SECONDS = 120
PROCESS_SECONDS = 300
"""The limit for a process to start. Ray restarts one that crashes, silently and forever."""
START_SECONDS = 4 * 3600
"""The limit for a rank to start, which may include fetching hundreds of gigabytes."""
UNIT_SECONDS = {"cuda": 15 * 60, "cpu": 6 * 3600}
HEALTH_CHECK_SECONDS = 75
"""Ray's health checks take about a minute to give up on a silent node."""
_POLL_SECONDS = 1


class _State(Enum):
    PLACING = auto()
    SPAWNING = auto()
    STARTING = auto()
    AWAITING_HEALTH_CHECK = auto()
    """The rank could not start, and the cause may be a dead node that Ray has yet to notice."""
    WORKING = auto()
    IDLE = auto()


@dataclass
class _Actor:
    """One rank's actor, and the answer that the pool is waiting for."""

    group: Any
    handle: Any = None
    nodes: set[str] = field(default_factory=set)
    state: _State = _State.PLACING
    awaited: Any = None
    deadline: float = math.inf
    on_timeout: RankFailure | StageError = field(init=False)

    def expect(
        self, state: _State, awaited: Any, seconds: float, on_timeout: RankFailure | StageError
    ) -> None:
        self.state, self.awaited, self.on_timeout = state, awaited, on_timeout
        self.deadline = time.monotonic() + seconds

    def call(self, state: _State, awaited: Any, seconds: float) -> None:
        self.expect(state, awaited, seconds, RankFailure(f"no answer in {seconds} s"))

    def has_answered(self) -> bool:
        return bool(self.awaited and ray.wait([self.awaited], timeout=0)[0])


class Startable(Protocol):
    def start_in(self, group: Any) -> None:
        """Loads the model onto the devices of this placement group."""


class UnitRunner(Startable, Protocol):
    def run_in_steps(self, unit: Any) -> Iterator[int]:
        """Runs a unit, and yields its tokens so far after each step."""

    def flush(self) -> None:
        """Returns once every unit that has run is stored."""


class RayActorPool:
    """Implements `calibration.dispatch.ActorPool`.

    Each actor is `rank_class(*arguments)`. One that is given units must be a `UnitRunner`.
    """

    def __init__(
        self,
        rank_class: type[Startable],
        arguments: tuple[object, ...],
        parallelism: Parallelism,
        device: Device,
        wait_for_nodes: int,
    ) -> None:
        self.size = parallelism.data_parallel
        self.expects_nodes = wait_for_nodes > 0
        self._actor_class, self._arguments = ray.remote(rank_class), arguments
        self._strategy, self._device = parallelism.placement_strategy, device
        self._wait_for_nodes = wait_for_nodes
        self._unit_seconds = parallelism.unit_timeout_seconds or UNIT_SECONDS[device]
        self._resource, self._bundle_sizes, self._replica_labels = _await_nodes(
            parallelism, device, wait_for_nodes
        )
        self._actors: dict[int, _Actor] = {}
        self._has_started: set[int] = set()
        self._next_health_check = self._last_active = time.monotonic()
        for rank in range(self.size):
            self.launch(rank)

    def launch(self, rank: int) -> None:
        selector = None
        if self._replica_labels:
            selector = [{REPLICA_LABEL: self._replica_labels[rank]}] * len(self._bundle_sizes)
        group = ray.util.placement_group(
            [{self._resource: size} for size in self._bundle_sizes],
            self._strategy,
            bundle_label_selector=selector,
        )
        on_timeout = RankFailure(
            f"Ray did not place it in {PLACEMENT_SECONDS} s: a node has gone, or other work holds "
            f"the cluster's {self._resource}s"
        )
        seconds = math.inf if self.expects_nodes else PLACEMENT_SECONDS
        self._actors[rank] = _Actor(group)
        self._actors[rank].expect(_State.PLACING, group.ready(), seconds, on_timeout)

    def run(self, rank: int, unit: object) -> None:
        actor = self._actors[rank]
        actor.call(_State.WORKING, actor.handle.run_in_steps.remote(unit), self._unit_seconds)

    def flush(self, rank: int) -> None:
        actor = self._actors[rank]
        actor.call(_State.WORKING, actor.handle.flush.remote(), self._unit_seconds)

    def next_event(self, on_progress: Callable[[UnitProgress], None] = lambda _: None) -> RankEvent:
        while True:
            # Health is checked by the clock, because busy ranks may never leave a pause.
            if time.monotonic() >= self._next_health_check:
                if event := self._check_health():
                    return event
                self._next_health_check = time.monotonic() + _POLL_SECONDS
            ranks = {each.awaited: rank for rank, each in self._actors.items() if each.awaited}
            if not ranks:
                time.sleep(_POLL_SECONDS)
                continue
            done, _ = ray.wait(list(ranks), timeout=_POLL_SECONDS)
            if done and (event := self._advance(ranks[done[0]], on_progress)):
                return event

    def close(self) -> None:
        for rank in list(self._actors):
            self._remove(rank)

    def _remove(self, rank: int) -> None:
        actor = self._actors.pop(rank)
        if actor.handle:
            ray.kill(actor.handle)
        # Removing the group also ends the actors that vLLM started in it.
        ray.util.remove_placement_group(actor.group)

    def _advance(self, rank: int, on_progress: Callable[[UnitProgress], None]) -> RankEvent | None:
        """Takes a rank's answer, and moves the rank to its next state."""
        actor = self._actors[rank]
        try:
            if not isinstance(actor.awaited, ray.ObjectRefGenerator):
                ray.get(actor.awaited)
            # A unit's failure comes as the last item of its stream.
            elif (item := next(actor.awaited, None)) is not None:
                on_progress(UnitProgress(rank, ray.get(item)))
                actor.call(_State.WORKING, actor.awaited, self._unit_seconds)
                return None
        except RayError as error:
            return self._handle_error(rank, error)
        if actor.state is _State.PLACING:
            self._spawn(actor)
        elif actor.state is _State.SPAWNING:
            actor.call(_State.STARTING, actor.handle.start_in.remote(actor.group), START_SECONDS)
        else:
            actor.call(_State.IDLE, None, math.inf)
            self._has_started.add(rank)
            return RankEvent(rank)
        return None

    def _spawn(self, actor: _Actor) -> None:
        table = ray.util.placement_group_table(actor.group)
        actor.nodes = set(table["bundles_to_node_id"].values())
        # Where vLLM starts an actor for each device, ours must leave the devices to those.
        held = {self._resource: self._bundle_sizes[0]} if len(self._bundle_sizes) == 1 else {}
        actor.handle = self._actor_class.options(
            num_cpus=held.get("CPU", 0),
            num_gpus=held.get("GPU", 0),
            # vLLM passes these on to its own actors, which import vLLM before they run our code.
            runtime_env={"env_vars": environment.variables(self._device)},
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                actor.group,
                placement_group_bundle_index=0,
                placement_group_capture_child_tasks=True,
            ),
        ).remote(*self._arguments)
        on_timeout = RankFailure(
            f"its process did not start in {PROCESS_SECONDS} s: see raylet.err in its node's logs"
        )
        actor.expect(
            _State.SPAWNING, actor.handle.__ray_ready__.remote(), PROCESS_SECONDS, on_timeout
        )

    def _handle_error(self, rank: int, error: RayError) -> RankEvent | None:
        actor = self._actors[rank]
        starting = actor.state is not _State.WORKING
        failure = read_failure(error, starting=starting, ran_before=rank in self._has_started)
        if isinstance(failure, RankFailure):
            may_be_a_dead_node = failure.cannot_start
        else:
            may_be_a_dead_node = starting and failure.cause is not Cause.OUT_OF_GPU_MEMORY
        # The node that the error came from is alive, so only a rank on several nodes waits.
        if may_be_a_dead_node and self.expects_nodes and len(actor.nodes) > 1:
            actor.expect(_State.AWAITING_HEALTH_CHECK, None, HEALTH_CHECK_SECONDS, failure)
            return None
        return self._report_failure(rank, failure)

    def _check_health(self) -> RankEvent | None:
        """Finds the failures that no call reports. A rank whose peer has died may simply hang."""
        alive, now = {node["NodeID"] for node in _live_nodes()}, time.monotonic()
        for rank, actor in self._actors.items():
            if actor.nodes - alive:
                return self._report_failure(rank, RankFailure("one of its nodes has died"))
            if now > actor.deadline and not actor.has_answered():
                return self._report_failure(rank, actor.on_timeout)
        if any(actor.state is not _State.PLACING for actor in self._actors.values()):
            self._last_active = now
        elif self.expects_nodes and now > self._last_active + self._wait_for_nodes:
            raise StageError(
                Cause.WORKER_FAULT,
                f"no rank is running, and Ray found no nodes for one in {self._wait_for_nodes} s",
            )
        return None

    def _report_failure(self, rank: int, failure: RankFailure | StageError) -> RankEvent:
        if isinstance(failure, StageError):
            raise failure from None
        self._last_active = time.monotonic()
        self._remove(rank)
        return RankEvent(rank, failure)


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _await_nodes(
    parallelism: Parallelism, device: Device, seconds: int
) -> tuple[str, list[int], list[str] | None]:
    """Waits until the replicas fit, and returns their resource, bundle sizes and labels.

    A caller that allows time to wait expects nodes to come, so a shortage is then worth a retry.
    """
    deadline = time.monotonic() + seconds
    while True:
        nodes = _live_nodes()
        try:
            resources = [node["Resources"] for node in nodes]
            resource, sizes = place(parallelism, resources, device)
            break
        except StageError as error:
            if not seconds:
                raise
            if time.monotonic() > deadline:
                raise StageError(Cause.WORKER_FAULT, f"after {seconds} s, {error}") from error
        time.sleep(_POLL_SECONDS)
    labelled = [
        (node["Labels"].get(REPLICA_LABEL), int(node["Resources"].get(resource, 0)))
        for node in nodes
    ]
    return resource, sizes, align(parallelism, sizes, labelled)


def read_failure(error: RayError, *, starting: bool, ran_before: bool) -> RankFailure | StageError:
    """Classifies what Ray raised for a rank. A StageError means that no restart can help."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, DamagedWorkError):
        return cause
    if isinstance(cause, StageError) and cause.cause.exit_code is not ExitCode.FAULT:
        # The model fitted before, so the GPU is full of what the failed rank left behind.
        left_over = cause.cause is Cause.OUT_OF_GPU_MEMORY and starting and ran_before
        if not left_over:
            return cause
    killed = isinstance(cause, OutOfMemoryError) or KILLED_FOR_MEMORY in str(cause)
    raised_by_rank = not isinstance(cause, RayError) or getattr(cause, "actor_init_failed", False)
    return RankFailure(
        one_line(cause, 600),
        cannot_start=starting and raised_by_rank and not killed,
        out_of_memory=killed,
    )
