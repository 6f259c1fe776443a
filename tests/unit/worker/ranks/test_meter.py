"""The rate and the time left that calibration reports."""

from types import SimpleNamespace

from quantcal_api.progress import Progress
from quantcal_worker.planning.plan import Unit
from quantcal_worker.ranks.meter import Meter
from tests.support.simulation import SimulatedCrew

UNITS = [Unit(index=index, batches=[[30, 10]], histograms=False) for index in range(8)]


def test_the_rate_leaves_out_start_up_and_changes_only_with_a_finished_unit():
    clock = SimpleNamespace(now=0)
    meter = Meter(100, UNITS, lambda: clock.now, lambda _: None)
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
    crew = SimulatedCrew([10], dies_in={0: [3]}, slow_storage=True, back_in=500)
    seen = crew.work_through(UNITS)
    assert [each.samples_done for each in seen] == list(range(2, 17, 2))
    assert {each.tokens_per_second for each in seen} == {10}
    assert seen[-1].seconds_left == 0
