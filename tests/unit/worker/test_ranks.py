import pytest

from benchmarks.dispatch import busy_share
from quantcal_api.spec import Parallelism
from quantcal_worker.errors import StageError
from quantcal_worker.planning.plan import Unit
from quantcal_worker.ranks.placement import bundle_sizes, place
from tests.support.simulation import SimulatedCrew

EIGHT_UNITS = [Unit(index=index, batches=[[40]], histograms=False) for index in range(8)]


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
def test_a_placement_that_fits(dp, tp, strategy, nodes, bundles):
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


def test_each_unit_runs_once_and_a_faster_rank_takes_more():
    crew = SimulatedCrew([3, 1])
    assert len(crew.work_through(EIGHT_UNITS)) == 8
    assert sorted(crew.started) == list(range(8))
    assert crew.busy == pytest.approx([80, 80])


@pytest.mark.parametrize(("slow_storage", "reruns"), [(False, 1), (True, 2)])
def test_a_lost_rank_costs_its_unit_and_one_that_it_was_still_storing(slow_storage, reruns):
    crew = SimulatedCrew([1, 1], dies_in={0: 3}, slow_storage=slow_storage)
    assert len(crew.work_through(EIGHT_UNITS)) == 8
    assert crew.stored == set(range(8))
    assert len(crew.started) == 8 + reruns


def test_an_idle_rank_takes_over_the_last_unit():
    crew = SimulatedCrew([1, 100], dies_in={0: 1})
    crew.work_through(EIGHT_UNITS)
    assert crew.stored == set(range(8))


def test_losing_every_rank_is_a_fault_worth_retrying():
    with pytest.raises(StageError, match="every rank is lost") as caught:
        SimulatedCrew([1, 1], dies_in={0: 1, 1: 2}).work_through(EIGHT_UNITS)
    assert caught.value.cause.exit_code == 1


def test_16_ranks_of_uneven_speed_stay_busy_on_a_simulated_clock():
    assert min(busy_share(samples=512, seed=seed) for seed in range(10)) >= 0.9


def test_a_head_with_no_gpu_leaves_exactly_4_gpus_to_two_replicas():
    nodes = [{"CPU": 16}, {"CPU": 2, "GPU": 2}, {"CPU": 2, "GPU": 2}]
    assert place(Parallelism(data_parallel=2, tensor_parallel=2), nodes, "cuda") == ("GPU", [2])
