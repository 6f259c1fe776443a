"""Decides whether DP x TP fits a Ray cluster, and in which bundles. Ray would wait forever."""

from collections import Counter
from collections.abc import Mapping, Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Parallelism
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import Device


def place(
    parallelism: Parallelism, nodes: Sequence[Mapping[str, float]], device: Device
) -> tuple[str, list[int]]:
    """Returns the Ray resource that a replica reserves, and its amount in each bundle."""

    def sizes(resource: str) -> list[int]:
        return bundle_sizes(parallelism, [int(node.get(resource, 0)) for node in nodes], resource)

    if device == "cuda":
        return "GPU", sizes("GPU")
    if len(on_cpus := sizes("CPU")) == 1:
        return "CPU", on_cpus
    # vLLM's Ray executor can only reserve what Ray calls a GPU, whether or not one is there.
    if not any(node.get("GPU") for node in nodes):
        raise StageError(
            Cause.INVALID_PARALLELISM,
            "a replica on CPUs must be packed on one node, unless the nodes declare --num-gpus",
        )
    return "GPU", sizes("GPU")


def bundle_sizes(parallelism: Parallelism, nodes: Sequence[int], resource: str) -> list[int]:
    """Returns the sizes of one replica's bundles, given each node's amount of the resource.

    A replica that fits a node is one bundle, and vLLM forks its workers. Otherwise each worker has
    a bundle, as vLLM's Ray executor requires.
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


def align(
    parallelism: Parallelism, sizes: Sequence[int], nodes: Sequence[tuple[str | None, int]]
) -> list[str] | None:
    """Returns a replica label for each rank, or None if too few labels have room for a replica.

    `nodes` holds each node's label and device count. Nodes with one label are replaced together, so
    a rank across two labels would be lost with either.
    """
    spread = parallelism.placement_strategy == "STRICT_SPREAD"
    room: Counter[str] = Counter()
    for label, devices in nodes:
        if label:
            bundles = devices // sizes[0]
            room[label] += min(bundles, 1) if spread else bundles
    # Labels are sorted by length first, so that 10 comes after 9.
    usable = sorted((each for each in room if room[each] >= len(sizes)), key=lambda x: (len(x), x))
    replicas = parallelism.data_parallel
    return usable[:replicas] if len(usable) >= replicas else None
