"""Which nodes the replicas get."""

import pytest

from quantcal_api.spec import Parallelism
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.placement import align, bundle_sizes, place


def sizes(dp, tp, strategy, nodes):
    parallelism = Parallelism(data_parallel=dp, tensor_parallel=tp, placement_strategy=strategy)
    return bundle_sizes(parallelism, nodes, "GPU")


@pytest.mark.parametrize(
    ("dp", "tp", "strategy", "nodes", "bundles"),
    [
        (2, 2, "PACK", [0, 4], [2]),
        (2, 4, "STRICT_PACK", [4, 4], [4]),
        (4, 16, "PACK", [8] * 8, [1] * 16),
        (2, 4, "PACK", [6, 2], [1] * 4),
        (2, 2, "SPREAD", [4], [1, 1]),
        (2, 2, "STRICT_SPREAD", [2, 1, 1], [1, 1]),
    ],
)
def test_a_replica_is_one_bundle_if_packed_on_one_node_and_else_one_for_each_gpu(
    dp, tp, strategy, nodes, bundles
):
    assert sizes(dp, tp, strategy, nodes) == bundles


@pytest.mark.parametrize(
    ("dp", "tp", "strategy", "nodes", "words"),
    [
        (2, 2, "PACK", [0, 3], "it needs 4 GPUs, and is 1 short. Its nodes have these GPUs: 3"),
        (1, 1, "PACK", [0], "these GPUs: none"),
        (2, 4, "STRICT_PACK", [6, 2], "each replica on one node, and only 1 fit"),
        (2, 2, "STRICT_SPREAD", [3, 1], "needs 2 different nodes for each replica"),
    ],
)
def test_a_placement_that_does_not_fit_says_what_is_short(dp, tp, strategy, nodes, words):
    with pytest.raises(StageError, match=words) as caught:
        sizes(dp, tp, strategy, nodes)
    assert caught.value.cause.exit_code == 2


def test_a_head_with_no_gpu_leaves_exactly_4_gpus_to_two_replicas():
    nodes = [{"CPU": 16}, {"CPU": 2, "GPU": 2}, {"CPU": 2, "GPU": 2}]
    assert place(Parallelism(data_parallel=2, tensor_parallel=2), nodes, "cuda") == ("GPU", [2])


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes", "labels"),
    [
        ("PACK", [1] * 4, [(None, 0), ("1", 2), ("0", 2), ("1", 2), ("0", 2)], ["0", "1"]),
        ("PACK", [2], [("10", 2), ("9", 2), ("11", 2)], ["9", "10"]),
        ("PACK", [2], [("", 2), (None, 2)], None),
        ("PACK", [2], [("0", 2), ("0", 2)], None),
        ("PACK", [2], [("0", 4), ("1", 1), ("1", 1)], None),
        ("PACK", [1] * 4, [("0", 4), ("1", 2), (None, 2)], None),
        ("STRICT_SPREAD", [1, 1], [("0", 2), ("1", 2)], None),
        ("STRICT_SPREAD", [1, 1], [("0", 1), ("1", 1)] * 2, ["0", "1"]),
    ],
)
def test_two_ranks_are_pinned_only_if_each_fits_a_label(strategy, bundles, nodes, labels):
    parallelism = Parallelism(
        data_parallel=2, tensor_parallel=sum(bundles), placement_strategy=strategy
    )
    assert align(parallelism, bundles, nodes) == labels
