"""Whether DP x TP fits a Ray cluster, and in which bundles. Ray itself would wait forever."""

from collections.abc import Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Parallelism
from quantcal_worker.errors import StageError


def bundle_sizes(parallelism: Parallelism, nodes: Sequence[int], resource: str) -> list[int]:
    """The bundles of one replica, given how many of the resource each node has.

    A replica that fits a node is one bundle, and vLLM forks its workers. Otherwise each worker
    has a bundle, as vLLM's Ray executor requires.
    """
    replicas, width = parallelism.data_parallel, parallelism.tensor_parallel
    strategy = parallelism.placement_strategy
    nodes = sorted((count for count in nodes if count), reverse=True)

    def refuse(shortage: str) -> StageError:
        return StageError(
            Cause.INVALID_PARALLELISM,
            f"DP={replicas} x TP={width} does not fit the Ray cluster: {shortage}. "
            f"Its nodes have these {resource}s: {', '.join(map(str, nodes)) or 'none'}",
        )

    if (missing := replicas * width - sum(nodes)) > 0:
        raise refuse(f"it needs {replicas * width} {resource}s, and is {missing} short")
    whole = sum(count // width for count in nodes)
    if strategy in ("PACK", "STRICT_PACK") and whole >= replicas:
        return [width]
    if strategy == "STRICT_PACK":
        raise refuse(f"STRICT_PACK keeps each replica on one node, and only {whole} fit")
    # A node can give each replica one device at most.
    if strategy == "STRICT_SPREAD" and sum(min(n, replicas) for n in nodes) < replicas * width:
        raise refuse(f"STRICT_SPREAD needs {width} different nodes for each replica")
    return [1] * width
