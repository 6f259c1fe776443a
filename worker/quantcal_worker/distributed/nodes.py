"""Fetches a replica's model on each of its Ray nodes, and runs clean-ups on all nodes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.arriving import ArrivingModel

_TIDYING_SECONDS = 120
_REPORTING_SECONDS = 5


@contextmanager
def arriving_on_each_node(
    group: Any, fetch: Callable[[], AbstractContextManager[ArrivingModel]]
) -> Iterator[ArrivingModel]:
    """Fetches the model on each node of the group, this one included, while the block runs."""
    with fetch() as model:
        remote = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_fetch_as_peer)
        peers = [remote.options(scheduling_strategy=each).remote(fetch) for each in _peers(group)]
        try:
            if others := {ray.get(next(peer)) for peer in peers} - {model.folder}:
                raise StageError(
                    Cause.INVALID_PARALLELISM,
                    f"the nodes of one replica keep the model at {model.folder} and "
                    f"{min(others)}: give them the same QUANTCAL_CACHE_DIR",
                )
            yield model
        except Exception:
            # An engine that misses a file knows only that. The peer that was fetching it knows why.
            ended = [peer.completed() for peer in peers]
            ray.get(ray.wait(ended, num_returns=len(ended), timeout=_REPORTING_SECONDS)[0])
            raise
        ray.get([peer.completed() for peer in peers])


def _fetch_as_peer(fetch: Callable[[], AbstractContextManager[ArrivingModel]]) -> Iterator[Path]:
    with fetch() as model:
        yield model.wait_until_loadable()


def _peers(group: Any) -> list[PlacementGroupSchedulingStrategy]:
    """Returns a way to run a task on each of the group's other nodes."""
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    bundles = {node: bundle for bundle, node in nodes.items()}
    bundles.pop(ray.get_runtime_context().get_node_id(), None)
    return [PlacementGroupSchedulingStrategy(group, bundle) for bundle in bundles.values()]


def on_each_node(action: Callable[[], None]) -> None:
    """Runs `action` on every node that could have held an engine, and ignores any failure."""
    remote = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(lambda: action())
    calls = [
        remote.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}
    ]
    ray.wait(calls, num_returns=len(calls), timeout=_TIDYING_SECONDS)
