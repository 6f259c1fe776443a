"""GPUs that Kubernetes frees while the operator is away, and sidecars that would keep them."""

import json

import pytest

from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import (
    ACCURACY,
    FP8,
    OUTCOMES,
    RUNNING,
    World,
    condition,
    exited,
    fault,
)

SPANNING = {"quantization": FP8, "parallelism": {"tensorParallel": 16}}


def driven(stage="calibrate", **spec):
    world = World(**spec).advance_to(stage)
    return world, world.add_pod(stage, RUNNING)


def end_unattended(world, stage, driver, status):
    """The operator does not reconcile here."""
    driver["status"] = status
    ending = "Complete" if status["phase"] == "Succeeded" else "FailureTarget"
    world.resources[stage]["status"] = {"conditions": [condition(ending)]}
    world.expire()
    assert [pod for pod in world.pods if pod["status"]["phase"] == "Running"] == []
    assert not {"ray", "vray"} & world.resources.keys()


@pytest.mark.parametrize(
    ("status", "standing", "words"),
    [
        (exited(0, {}), ("Merging", "Starting"), "merge"),
        (fault("NotFinite", code=2), ("Failed", "NotFinite"), "the worker's words"),
        (fault("StorageFault"), ("Provisioning", "Retrying"), "the worker's words"),
        (exited(137, reason="OOMKilled"), ("Provisioning", "Retrying"), "spec.pods.driver"),
    ],
)
def test_calibration_s_cluster_goes_with_its_driver_and_the_outcome_stays(status, standing, words):
    world, driver = driven()
    end_unattended(world, "calibrate", driver, status)
    world.wait(86_400)

    assert world.standing == standing
    assert words in world.message
    assert (world.writes.count("create ray"), world.pods_of("driver")) == (1, [driver])


def test_verification_s_cluster_goes_with_its_driver_and_the_accuracy_stays():
    world, driver = driven("verify", **SPANNING)
    end_unattended(world, "verify", driver, exited(0, OUTCOMES["verify"]))
    world.reconcile()

    assert (world.status["phase"], world.status["accuracy"]) == ("Succeeded", ACCURACY)
    world.wait(86_400)
    world.sweep()
    assert world.pods == []


def test_an_operator_that_stops_just_after_it_created_a_driver_still_hands_the_cluster_over():
    world = World().advance_to("calibrate")
    driver = world.make_pod("calibrate", RUNNING)
    world.reconciler.patch_before_exit("team", "tiny")

    end_unattended(world, "calibrate", driver, exited(0, {}))
    world.reconcile()
    assert world.status["phase"] == "Merging"


def test_a_driver_that_was_deleted_frees_its_cluster_and_the_stage_starts_again():
    world, driver = driven()
    world.pods.remove(driver)
    end_unattended(world, "calibrate", driver, exited(143))
    world.reconcile()

    assert (world.standing, world.writes.count("create ray")) == (("Provisioning", "Starting"), 2)


@pytest.mark.parametrize(("outcome_kept", "next_resource"), [(True, "merge"), (False, "ray")])
def test_a_cluster_that_a_dead_node_keeps_terminating_does_not_block_the_job(
    outcome_kept, next_resource
):
    """The TTL controller deletes in the foreground, so the cluster waits for its last pod."""
    world, driver = driven()
    cluster, (worker,) = world.resources["ray"], world.pods_of("calibrate")
    end_unattended(world, "calibrate", driver, exited(0, {}))
    for stuck in (cluster, worker):
        stuck["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.objects[cluster["metadata"]["name"]] = cluster
    world.pods[:] = [driver, worker] if outcome_kept else [worker]
    world.writes.clear()
    world.wait(60)
    world.wait(2)

    assert f"create {next_resource}" in world.writes


def test_workers_lost_while_the_operator_is_down_are_a_fault_only_if_it_keeps_happening():
    world, driver = driven(backoffLimit=0)
    for _ in range(3):
        end_unattended(world, "calibrate", driver, fault("WorkerFault"))
        world.reconcile()
        assert world.standing == ("Provisioning", "Interrupted")
        world.wait(2)
        world.finish("ray")
        driver = world.add_pod("calibrate", RUNNING)
    end_unattended(world, "calibrate", driver, fault("WorkerFault"))
    world.reconcile()

    assert world.standing == ("Failed", "WorkerFault")
    assert "the worker's words" in world.message


@pytest.mark.parametrize(("pods", "phase"), [(None, "Failed"), ({"image": "new"}, "Provisioning")])
def test_an_edit_to_the_pods_made_before_an_unattended_failure_gets_its_attempt(pods, phase):
    world, driver = driven()
    world.edit(pods=pods)
    end_unattended(world, "calibrate", driver, fault("OutOfGpuMemory", code=2))
    world.reconcile()
    world.reconcile()

    assert world.status["phase"] == phase


def test_a_cluster_that_a_crashed_operator_never_handed_over_gets_a_new_driver():
    world = World().advance_to("ray")
    world.errors["patch"] = ApiError(500, "the operator is gone")
    world.finish("ray")
    world.make_pod("calibrate", exited(0, {}))
    world.resources["calibrate"]["status"] = {"conditions": [condition("Complete")]}
    world.expire()
    world.errors.clear()
    world.reconcile()
    world.finish("calibrate")

    assert (world.status["phase"], world.attempts_and_faults("calibrate")) == ("Merging", (1, 0))
    assert (world.writes.count("create ray"), world.writes.count("create calibrate")) == (1, 2)


def test_a_cluster_that_waits_in_its_queue_does_not_go_with_its_driver():
    world, _ = driven()
    world.resources["ray"]["spec"]["suspend"] = True
    world.reconcile()
    world.expire()

    assert world.resources.keys() == {"prepare", "ray"}
    assert (len(world.policies), world.pods_of("driver")) == (1, [])


@pytest.mark.parametrize(
    "stop",
    [
        lambda world: world.edit(suspend=True),
        lambda world: world.objects.pop(world.resources["calibrate"]["metadata"]["name"]),
    ],
)
def test_a_running_driver_does_not_outlive_its_job(stop):
    world, _ = driven()
    stop(world)
    world.reconcile()

    assert (world.pods_of("driver"), "ray" in world.resources) == ([], False)


def test_nothing_has_a_finalizer_and_each_edit_is_made_once():
    world, driver = driven()
    world.wait(60)

    assert "finalizers" not in json.dumps([world.job, world.objects, world.policies, world.pods])
    assert world.patches == [*world.policies, driver["metadata"]["name"]]


def test_a_refused_edit_does_not_hold_up_the_job():
    world = World()
    world.errors["patch"] = ApiError(403, "denied by a policy")

    assert world.advance_to(None).status["phase"] == "Succeeded"


def beside_a_sidecar(world, resource, status, position=0, shard=None):
    """A pod whose worker has ended with this status, while its sidecar runs on."""
    pod = world.make_pod(resource, status | {"phase": "Running"})
    pod["spec"]["containers"].insert(position, {"name": "proxy"})
    running = {"name": "proxy", "state": {"running": {}}}
    pod["status"]["containerStatuses"] = [running, *status["containerStatuses"]]
    if shard:
        pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"] = shard
    world.reconcile()
    return pod


def obey_the_deadline(pod):
    assert pod["spec"]["activeDeadlineSeconds"] == 1
    words = "Pod was active on the node longer than the specified deadline"
    pod["status"] |= {"phase": "Failed", "reason": "DeadlineExceeded", "message": words}


@pytest.mark.parametrize("position", [0, 1], ids=["first", "last"])
@pytest.mark.parametrize(
    ("stage", "status", "standing", "words"),
    [
        ("prepare", exited(0, OUTCOMES["prepare"]), ("Provisioning", "Starting"), "RayCluster"),
        ("calibrate", exited(0, {}), ("Merging", "Starting"), "merge"),
        ("verify", exited(0, OUTCOMES["verify"]), ("Succeeded", "Succeeded"), "finished"),
        ("verify", fault("KlTooHigh", code=3), ("Failed", "KlTooHigh"), "the worker's words"),
        ("merge", exited(139), ("Merging", "Retrying"), "exited with code 139"),
    ],
)
def test_a_sidecar_is_stopped_and_the_worker_s_exit_decides(
    stage, status, standing, words, position
):
    world = World(quantization=FP8).advance_to(stage)
    obey_the_deadline(beside_a_sidecar(world, stage, status, position))
    world.fail(stage)

    assert (world.standing, world.status["gpus"]) == (standing, 0)
    assert words in world.message
    assert stage in world.resources, "its log is kept"


def test_gpus_are_counted_behind_a_sidecar():
    world = World(quantization=FP8, parallelism={"tensorParallel": 2}).advance_to("verify")
    beside_a_sidecar(world, "verify", exited(0, OUTCOMES["verify"]))

    assert world.status["gpus"] == 2


@pytest.mark.parametrize(
    ("shards", "standing"),
    [("01", ("Verifying", "Starting")), ("00", ("Quantizing", "Retrying"))],
)
def test_an_indexed_job_has_finished_only_when_each_shard_s_worker_has(shards, standing):
    world = World(quantization=FP8 | {"parallelism": 2}).advance_to("quantize")
    for shard in shards:
        obey_the_deadline(beside_a_sidecar(world, "quantize", exited(0, {}), shard=shard))
    world.fail("quantize")

    assert world.standing == standing


def test_no_pod_is_stopped_that_the_kubelet_will_end_or_restart():
    world = World().advance_to("prepare")
    world.add_pod("prepare", exited(0, OUTCOMES["prepare"]) | {"phase": "Running"})
    world.finish("prepare")
    world.add_pod("head", RUNNING)
    beside_a_sidecar(world, "ray", exited(1))

    assert (world.patches, world.standing[1]) == ([], "Retrying")
