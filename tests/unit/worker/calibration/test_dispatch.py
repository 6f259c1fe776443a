"""Which rank gets which unit, and what the failure of a rank costs."""

import statistics

import pytest

from benchmarks.dispatch import busy_share
from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.distributed.events import RankFailure
from quantcal_worker.plan.types import Unit
from tests.support.simulation import SimulatedPool

EIGHT_UNITS = [Unit(index=index, batches=[[40]], histograms=False) for index in range(8)]


def test_each_unit_runs_once_and_a_faster_rank_takes_more():
    pool = SimulatedPool([3, 1])
    assert len(pool.work_through(EIGHT_UNITS)) == 8
    assert sorted(pool.started) == list(range(8))
    assert pool.busy == pytest.approx([80, 80])


@pytest.mark.parametrize(("slow_storage", "reruns"), [(False, 1), (True, 2)])
def test_a_lost_rank_costs_its_unit_and_one_that_it_was_still_storing(slow_storage, reruns):
    pool = SimulatedPool([1, 1], dies_in={0: [3]}, slow_storage=slow_storage)
    assert len(pool.work_through(EIGHT_UNITS)) == 8
    assert pool.stored == set(range(8))
    assert len(pool.started) == 8 + reruns


def test_an_idle_rank_takes_over_the_last_unit():
    pool = SimulatedPool([1, 100], dies_in={0: [1]})
    pool.work_through(EIGHT_UNITS)
    assert pool.stored == set(range(8))


def test_losing_every_rank_is_a_fault_worth_retrying():
    with pytest.raises(StageError, match="every rank is lost") as caught:
        SimulatedPool([1, 1], dies_in={0: [1], 1: [2]}).work_through(EIGHT_UNITS)
    assert caught.value.cause.exit_code == 1


@pytest.mark.parametrize("samples", [128, 256, 512])
def test_16_ranks_of_uneven_speed_stay_busy_on_a_simulated_clock(samples):
    shares = [busy_share(samples, seed) for seed in range(10)]
    assert min(shares) >= 0.9
    assert statistics.mean(shares) >= 0.92


def test_a_lost_rank_comes_back_while_the_other_goes_on():
    pool = SimulatedPool([1, 1], dies_in={0: [1]}, back_in=40)
    pool.work_through(EIGHT_UNITS)
    assert (pool.launched, pool.stored) == ([0], set(range(8)))
    # Nine runs and one absence, of 40 s each, on two ranks.
    assert pool.now == 200


def test_the_stage_does_not_wait_for_a_rank_that_is_still_coming_back():
    pool = SimulatedPool([1, 1], dies_in={0: [1]}, back_in=10_000)
    pool.work_through(EIGHT_UNITS)
    assert pool.now == 320


def test_a_rank_that_finishes_units_comes_back_any_number_of_times():
    pool = SimulatedPool([1], dies_in={0: [1, 2, 4, 5, 7, 8]}, back_in=1)
    pool.work_through(EIGHT_UNITS)
    assert (len(pool.launched), pool.stored) == (6, set(range(8)))


@pytest.mark.parametrize(
    ("failure", "restarts", "cause", "words"),
    [
        (
            RankFailure("killed"),
            2,
            Cause.WORKER_FAULT,
            "every rank is lost. The last error: killed",
        ),
        (RankFailure("no driver", cannot_start=True), 0, Cause.WORKER_FAULT, "no driver"),
        (
            RankFailure("low", out_of_memory=True),
            2,
            Cause.OUT_OF_MEMORY,
            "spec.pods.calibrate.resources",
        ),
    ],
)
def test_a_rank_that_gets_nowhere_is_given_up(failure, restarts, cause, words):
    pool = SimulatedPool([1], dies_in={0: range(9)}, back_in=1, failure=failure)
    with pytest.raises(StageError, match=words) as caught:
        pool.work_through(EIGHT_UNITS)
    assert (len(pool.launched), caught.value.cause) == (restarts, cause)


def test_a_rank_that_runs_units_and_never_stores_one_is_given_up():
    pool = SimulatedPool([1], dies_in={0: range(2, 100, 2)}, slow_storage=True, back_in=1)
    with pytest.raises(StageError, match="every rank is lost"):
        pool.work_through(EIGHT_UNITS)
    assert (len(pool.launched), pool.stored) == (2, set())
