"""Progress, GPUs and times: in the status, and in the metrics."""

import pytest

from quantcal_api.progress import Progress
from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import RUNNING, World


def calibrating():
    world = World(parallelism={"dataParallel": 2, "tensorParallel": 4}).advance_to("calibrate")
    world.add_pod("calibrate", RUNNING)
    return world


def test_progress_is_written_at_most_every_ten_seconds_and_only_when_it_changes():
    world = calibrating()
    before = len(world.writes)

    for second in range(1, 61):
        world.progress = Progress(samples_done=3, tokens_per_second=min(second, 30), seconds_left=9)
        world.wait(1)

    assert len(world.writes) - before == 3
    assert world.status["progress"] == {
        "summary": "3/8",
        "samplesDone": 3,
        "tokensPerSecond": 30,
        "secondsLeft": 9,
        "updateTime": "2030-01-01T00:00:30Z",
    }


def test_a_suspended_job_keeps_its_count_and_promises_no_time():
    world = calibrating()
    world.progress = Progress(samples_done=3, tokens_per_second=100, seconds_left=9)
    world.wait(10)
    world.edit(suspend=True)

    assert world.status["progress"].keys() == {"summary", "samplesDone", "updateTime"}
    assert world.status["progress"]["summary"] == "3/8"


def test_gpus_and_times_reach_the_status_and_the_metrics():
    world = calibrating()
    team = {"namespace": "team"}
    value = world.registry.get_sample_value
    assert world.status["gpus"] == value("quantcal_gpus", team) == 8

    world.wait(100)
    world.finish("calibrate")
    world.wait(50)

    assert (world.status["gpus"], world.status["progress"]["summary"]) == (0, "8/8")
    times = world.stage("calibrate")["startTime"], world.stage("calibrate")["completionTime"]
    assert times == ("2030-01-01T00:00:00Z", "2030-01-01T00:01:40Z")
    assert value("quantcal_gpu_seconds_total", team) == 800
    assert value("quantcal_stage_duration_seconds_sum", {"stage": "calibrate"}) == 100
    assert value("quantcal_jobs", team | {"phase": "Calibrating"}) == 0
    assert value("quantcal_jobs", team | {"phase": "Merging"}) == 1

    world.job = None
    world.reconcile()
    assert value("quantcal_jobs", team | {"phase": "Merging"}) == 0


def test_a_reconcile_that_fails_is_counted():
    world = World()
    world.errors["Job"] = ApiError(500, "etcd is down")
    with pytest.raises(ApiError):
        world.reconcile()

    assert world.registry.get_sample_value("quantcal_reconcile_errors_total") == 1
