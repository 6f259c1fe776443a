"""Runs a function once on each of some Ray nodes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError

_TIDYING_SECONDS = 120


def fetch_on_each_node(group: Any, fetch: Callable[[], Path]) -> None:
    """Fetches the model on each node of the group. vLLM's workers all load from one path."""
    if group.bundle_count == 1:
        return
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    one_on_each = {node: bundle for bundle, node in nodes.items()}.values()
    remote = ray.remote(num_cpus=0, max_calls=1)(lambda: fetch())
    strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in one_on_each)
    folders = ray.get([remote.options(scheduling_strategy=each).remote() for each in strategies])
    if len(set(folders)) > 1:
        raise StageError(
            Cause.INVALID_PARALLELISM,
            f"the nodes of one replica keep the model at {min(folders)} and "
            f"{max(folders)}: give them the same QUANTCAL_CACHE_DIR",
        )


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
