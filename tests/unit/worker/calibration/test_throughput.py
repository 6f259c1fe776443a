"""The rate and the time left that calibration reports."""

from types import SimpleNamespace

from quantcal_api.progress import Progress
from quantcal_worker.calibration.throughput import ThroughputMeter
from quantcal_worker.plan.types import Unit
from tests.support.simulation import SimulatedPool

UNITS = [Unit(index=index, batches=[[30, 10]], histograms=False) for index in range(8)]


def test_the_rate_leaves_out_start_up_and_idle_time():
    clock = SimpleNamespace(now=0)
    meter = ThroughputMeter(100, UNITS, lambda: clock.now, lambda _: None)
    clock.now = 600
    for unit in UNITS[:3]:
        meter.start(unit)
    clock.now = 604
    meter.abandon(UNITS[2])
    assert meter.progress == Progress(samples_done=84)

    meter.finish(UNITS[0])
    clock.now = 900
    meter.start(UNITS[2])
    # Two ranks at 40 tokens in 4 s, and 280 tokens left.
    assert meter.progress == Progress(samples_done=86, tokens_per_second=20, seconds_left=14)


def test_a_unit_that_runs_twice_counts_once_and_an_outage_is_not_slowness():
    pool = SimulatedPool([10], dies_in={0: [3]}, slow_storage=True, back_in=500)
    seen = pool.work_through(UNITS)
    assert [each.samples_done for each in seen] == list(range(2, 17, 2))
    assert {each.tokens_per_second for each in seen} == {10}
    assert seen[-1].seconds_left == 0


def test_progress_moves_inside_a_unit_whose_samples_are_not_done_yet():
    clock, moves = SimpleNamespace(now=0), []
    meter = ThroughputMeter(16, UNITS, lambda: clock.now, moves.append)
    meter.start(UNITS[0])
    clock.now = 1
    meter.advance(UNITS[0], 10)
    assert (moves, meter.progress) == ([10], Progress(samples_done=0))
    clock.now = 15
    meter.advance(UNITS[0], 30)
    # 30 tokens in 15 s, and 290 left.
    assert meter.progress == Progress(samples_done=0, tokens_per_second=2, seconds_left=145)
    meter.finish(UNITS[0])
    assert (moves, meter.progress.samples_done) == ([10, 20, 10], 2)


def test_the_steps_of_ranks_count_each_token_once_though_units_run_again():
    pool = SimulatedPool([1, 1], dies_in={0: [3]}, slow_storage=True)
    pool.work_through(UNITS)
    assert len(pool.started) == 10
    assert pool.moves == [20] * 16
