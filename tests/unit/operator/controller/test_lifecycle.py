"""A job's way from apply to its end, through the reconciler and the pure `decide`."""

from dataclasses import replace

import pytest

from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import FP8, OUTCOMES, PLAN, RUNNING, World, condition, exited

RESOURCES = ["prepare", "ray", "calibrate", "merge", "quantize", "verify"]


def holding(world):
    return {each["type"] for each in world.status["conditions"] if each["status"] == "True"}


def test_stages_run_in_order_and_the_gpus_go_before_the_merger_comes():
    world = World(quantization=FP8).advance_to(None)

    assert world.resource_writes == [
        "create prepare",
        "create policy",
        "create ray",
        "create calibrate",
        "delete ray",
        "create merge",
        "create quantize",
        "create verify",
    ]
    phases = ["Preparing", "Provisioning", "Calibrating", "Merging", "Quantizing", "Verifying"]
    assert world.events == [("Normal", phase) for phase in [*phases, "Succeeded"]]
    assert holding(world) == {"Ready"}
    assert world.status["plan"] == PLAN
    assert world.status["outputs"] == {
        "calibration": "s3://artifacts/tiny/calibration",
        "model": "s3://artifacts/tiny/model",
        "report": "s3://artifacts/tiny/report.html",
    }


def test_without_quantization_the_job_ends_with_the_merge():
    world = World().advance_to(None)

    assert world.status["phase"] == "Succeeded"
    assert "quantize" not in world.resources
    assert world.status["outputs"] == {
        "calibration": "s3://artifacts/tiny/calibration",
        "report": "s3://artifacts/tiny/report.html",
    }


def test_a_calibration_that_is_already_stored_starts_no_gpu_pod(monkeypatch):
    monkeypatch.setitem(PLAN, "calibrated", True)
    world = World(quantization=FP8).advance_to("prepare")
    for resource in ("prepare", "merge", "quantize", "verify"):
        world.finish(resource)

    assert world.resource_writes == [
        "create prepare",
        "create merge",
        "create quantize",
        "create verify",
    ]
    assert holding(world) == {"Ready"}


@pytest.mark.parametrize("earlier", ["s3://artifacts/old/calibration", None])
def test_stored_statistics_or_none_go_from_prepare_straight_to_quantize(monkeypatch, earlier):
    for name, value in {"samples": 0, "tokens": 0, "units": 0, "calibrated": True}.items():
        monkeypatch.setitem(PLAN, name, value)
    quantization = FP8 if earlier else {"scheme": "fp8-dynamic"}
    world = World(dataset=None, calibration={"from": earlier}, quantization=quantization)
    world.advance_to("prepare")
    for resource in ("prepare", "quantize", "verify"):
        world.finish(resource)

    assert world.resource_writes == ["create prepare", "create quantize", "create verify"]
    assert holding(world) == {"Ready"}
    assert world.status["outputs"] == {
        **({"calibration": earlier} if earlier else {}),
        "model": "s3://artifacts/tiny/model",
        "report": "s3://artifacts/tiny/report.html",
    }
    assert not world.status.get("progress")


def test_the_driver_waits_for_workers_that_kuberay_has_yet_to_create():
    world = World(parallelism={"dataParallel": 2}).advance_to("ray")
    world.add_pod("head", RUNNING)
    world.add_pod("ray", RUNNING)
    world.set_status("ray", condition("RayClusterProvisioned"))

    assert world.standing == ("Provisioning", "Starting")
    assert holding(world) == {"Reconciling"}
    assert "calibrate" not in world.resources


@pytest.mark.parametrize("point", [*RESOURCES, None])
def test_a_hundred_reconciles_with_nothing_changed_write_nothing(point):
    world = World(quantization=FP8).advance_to(point)
    before = list(world.writes), list(world.events)

    for _ in range(100):
        world.wait(1)

    assert (world.writes, world.events) == before


@pytest.mark.parametrize("resource", RESOURCES)
def test_a_crash_between_acting_and_writing_the_status_changes_nothing(resource):
    undisturbed = World(quantization=FP8).advance_to(resource)
    undisturbed.finish(resource)
    world = World(quantization=FP8).advance_to(resource)
    if resource != "ray":
        world.add_pod(resource, exited(0, OUTCOMES.get(resource, {})))

    world.errors["status"] = ApiError(500, "crash")
    with pytest.raises(ApiError):
        world.finish(resource)
    world.errors.clear()
    world.reconcile()
    world.collect_garbage()

    assert world.status == undisturbed.status
    assert world.resource_writes == undisturbed.resource_writes


def test_a_status_that_lost_a_race_is_decided_again_at_once():
    world = World()
    world.errors["status"] = ApiError(409, "the object has been modified")

    assert world.reconcile() == 0
    assert world.events == []


@pytest.mark.parametrize(("point", "left"), [("merge", {"merge"}), (None, set())])
def test_finished_stages_do_not_rerun_when_their_resources_are_gone(point, left):
    world = World().advance_to(point)
    phase = world.status["phase"]
    world.objects.clear()
    world.pods.clear()
    world.reconcile()

    assert set(world.resources) == left
    assert world.status["phase"] == phase


def test_prepare_reruns_if_its_pod_went_before_the_plan_was_read():
    world = World().advance_to("prepare")
    world.set_status("prepare", condition("Complete"))
    world.wait(2)

    assert world.writes.count("create prepare") == 2
    assert "ray" not in world.resources


def test_a_job_that_is_being_deleted_gets_no_resources():
    world = World()
    world.job["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"

    assert world.reconcile() is None
    assert world.writes == []


def test_suspend_frees_the_gpus_and_resume_waits_for_the_old_pods():
    world = World().advance_to("calibrate")

    assert world.edit(suspend=True) is None
    assert set(world.resources) == {"prepare"}
    assert (world.status["phase"], holding(world)) == ("Suspended", set())

    world.edit(suspend=False)
    assert set(world.resources) == {"prepare"}
    world.collect_garbage()
    assert set(world.resources) == {"prepare", "ray"}
    assert world.status["observedGeneration"] == 3


def test_the_deadline_is_met_to_the_second_and_frees_the_gpus():
    world = World(activeDeadlineSeconds=100).advance_to("calibrate")

    assert world.wait(97) == 3
    world.wait(3)

    assert world.standing == ("Failed", "DeadlineExceeded")
    assert holding(world) == {"Stalled"}
    assert set(world.resources) == {"prepare"}


def test_the_deadline_starts_again_on_resume():
    world = World(activeDeadlineSeconds=100).advance_to("ray")
    world.wait(90)
    world.edit(suspend=True)
    world.wait(1000)
    world.edit(suspend=False)
    world.wait(99)

    assert world.status["phase"] == "Provisioning"


def test_an_edit_to_a_finished_job_is_acknowledged_and_starts_nothing():
    world = World().advance_to(None)
    finished_at = world.status["completionTime"]
    world.wait(60)
    world.edit(suspend=True)

    assert (world.status["phase"], world.status["completionTime"]) == ("Succeeded", finished_at)
    assert world.status["conditions"][0]["observedGeneration"] == 2


def test_a_stage_that_finished_before_its_start_was_recorded_counts():
    world = World()
    world.errors["status"] = ApiError(500, "crash")
    with pytest.raises(ApiError):
        world.reconcile()
    world.make_pod("prepare", exited(0, {"plan": PLAN}))
    world.resources["prepare"]["status"] = {"conditions": [condition("Complete")]}
    world.errors.clear()
    world.reconcile()
    world.reconcile()

    assert world.status["phase"] == "Provisioning"


def test_finished_resources_are_cleaned_up_on_time_and_the_job_stays():
    world = World(cleanupAfterSeconds=600).advance_to(None)
    finished = world.status

    assert world.wait(599) == 1
    assert set(world.resources) == {"prepare", "calibrate", "merge"}
    world.wait(1)

    assert world.resources == {}
    assert world.wait(1000) is None
    assert world.status == finished


def test_an_upgrade_leaves_a_planned_job_its_image():
    world = World().advance_to("ray")
    world.installation = replace(world.installation, worker_image="worker:2")
    world.finish("ray")

    (driver,) = world.resources["calibrate"]["spec"]["template"]["spec"]["containers"]
    assert (driver["image"], world.stage("calibrate")["attempts"]) == ("worker:1", 1)
