"""A rank or a measurer as Ray runs it, inside its placement group."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quantcal_api.outcome import Cause
from quantcal_worker.errors import StageError
from quantcal_worker.ranks.rank import Rank, fetch_model
from quantcal_worker.verification.measurer import Measurer


class RayRank(Rank):
    def start_in(self, group: Any) -> None:
        _fetch_on_each_node(group, partial(fetch_model, self.spec, self.plan))
        self.start(spans_bundles=group.bundle_count > 1)


class RayMeasurer(Measurer):
    def start_in(self, group: Any) -> None:
        """Loading is most of its work, so it does the rest in the same call."""
        _fetch_on_each_node(group, self.task.fetch)
        self.measure(spans_bundles=group.bundle_count > 1)


def _fetch_on_each_node(group: Any, fetch: Callable[[], Path]) -> None:
    """vLLM's workers load from one path, so each of their nodes needs the model there."""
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
