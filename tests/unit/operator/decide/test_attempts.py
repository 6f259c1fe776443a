"""What ends an attempt, what it costs, and what lets a failed job go on."""

from dataclasses import replace
from datetime import timedelta

import pytest

from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import FP8, RUNNING, World, condition, exited, fault

MORE_MEMORY = {"resources": {"limits": {"memory": "64Gi"}}}
KILLED = exited(137, reason="OOMKilled")
ON_A_DEAD_NODE = RUNNING | {
    "conditions": [condition("Ready", "False"), condition("ContainersReady")]
}


def restarted(after):
    (container,) = after["containerStatuses"]
    return RUNNING | {"containerStatuses": [{"name": "worker", "lastState": container["state"]}]}


def calibrating(**spec):
    world = World(**spec).advance_to("calibrate")
    world.add_pod("calibrate", RUNNING)
    world.wait(60)
    return world


def test_faults_are_retried_after_10_20_and_40_seconds_and_then_fail_the_job():
    world = World().advance_to("merge")

    for attempt, seconds in enumerate([10, 20, 40], 1):
        world.fail("merge", fault("StorageFault"))
        assert world.standing == ("Merging", "Retrying")
        assert world.wait(seconds - 1) == 1
        assert world.writes.count("create merge") == attempt
        world.wait(1)
    world.fail("merge", fault("StorageFault"))

    assert (world.standing, world.attempts_and_faults("merge")) == (
        ("Failed", "StorageFault"),
        (4, 4),
    )


def test_no_gpu_is_held_while_a_fault_is_waited_out():
    world = calibrating()
    world.fail("calibrate", fault("WorkerFault"))

    assert (world.standing, world.status["gpus"]) == (("Provisioning", "Retrying"), 0)
    world.wait(10)
    assert world.resources["ray"]["metadata"]["name"].endswith("-ray-2")


@pytest.mark.parametrize("cause", ["InvalidModel", "OutOfGpuMemory", "NotFinite"])
def test_what_a_retry_cannot_mend_is_not_retried_even_if_the_limit_is_raised(cause):
    world = calibrating()
    world.fail("calibrate", fault(cause, code=2))
    world.edit(backoffLimit=100)

    assert (world.standing, world.attempts_and_faults("calibrate")) == (("Failed", cause), (1, 1))


def test_a_lost_worker_ends_nothing():
    world = calibrating(parallelism={"dataParallel": 2})
    world.pods.remove(world.pods_of("calibrate")[0])
    world.add_pod("ray", {"phase": "Pending"})
    world.wait(3600)

    assert (world.standing, world.attempts_and_faults("calibrate")) == (
        ("Calibrating", "Running"),
        (1, 0),
    )


def replace_head(world):
    world.pods.remove(world.pods_of("head")[0])
    world.make_pod("head", RUNNING)


def preempt_workers(world):
    world.pods.remove(world.pods_of("calibrate")[0])
    world.make_pod("ray", {"phase": "Pending"})
    world.fail("calibrate", fault("WorkerFault"))


@pytest.mark.parametrize(
    "disturb",
    [
        replace_head,
        preempt_workers,
        lambda world: world.pods_of("head")[0].update(status=ON_A_DEAD_NODE),
        lambda world: world.pods_of("driver")[0].update(status=ON_A_DEAD_NODE),
        lambda world: world.pods_of("head")[0].update(
            status=restarted(exited(255, None, "Unknown"))
        ),
        lambda world: world.fail("calibrate", {"phase": "Failed", "reason": "NodeShutdown"}),
        lambda world: world.objects.pop(world.resources["ray"]["metadata"]["name"]),
    ],
)
def test_preemption_starts_a_new_attempt_and_costs_no_retry(disturb):
    world = calibrating(backoffLimit=0)
    disturb(world)
    world.reconcile()

    assert world.standing == ("Provisioning", "Interrupted")
    world.collect_garbage()
    world.wait(2)
    assert "ray" in world.resources
    assert world.attempts_and_faults("calibrate") == (2, 0)


def test_a_pod_that_a_dead_node_never_lets_go_does_not_block_the_next_attempt():
    world = calibrating()
    (head,) = world.pods_of("head")
    head["status"] = ON_A_DEAD_NODE
    world.reconcile()
    head["metadata"]["deletionTimestamp"] = (world.now + timedelta(seconds=5)).isoformat()
    world.pods[:] = [head]

    world.wait(5)
    assert "ray" not in world.resources
    world.wait(1)
    assert "ray" in world.resources


@pytest.mark.parametrize("role", ["head", "calibrate"])
def test_a_ray_pod_that_was_killed_for_its_memory_is_named(role):
    world = calibrating(backoffLimit=0)
    world.pods_of(role)[0]["status"] = restarted(after=KILLED)
    world.fail("calibrate", fault("WorkerFault"))

    assert world.standing == ("Failed", "OutOfMemory")
    assert f"spec.pods.{role}.resources" in world.message


def test_a_worker_that_crashes_as_it_starts_does_not_hold_gpus_until_the_deadline():
    world = World().advance_to("ray")
    world.add_pod("head", RUNNING)
    world.add_pod("ray", restarted(after=exited(1)))

    assert (world.standing[1], "ray" in world.resources) == ("Retrying", False)


def out_of_memory():
    world = World(backoffLimit=0).advance_to("merge")
    world.fail("merge", KILLED)
    return world


def out_of_time(limit):
    world = World(**{limit: 60}).advance_to("ray")
    world.reconcile()
    world.wait(60)
    return world


@pytest.mark.parametrize(
    ("failed", "idle_edit", "edit"),
    [
        (out_of_memory, {"activeDeadlineSeconds": 10**6}, {"backoffLimit": 1}),
        (out_of_memory, {"pods": {"head": MORE_MEMORY}}, {"pods": {"merge": MORE_MEMORY}}),
        (
            lambda: out_of_time("activeDeadlineSeconds"),
            {"activeDeadlineSeconds": 30},
            {"activeDeadlineSeconds": 61},
        ),
        (
            lambda: out_of_time("activeDeadlineSeconds"),
            {"backoffLimit": 9},
            {"activeDeadlineSeconds": None},
        ),
        (
            lambda: out_of_time("provisioningDeadlineSeconds"),
            {"suspend": False},
            {"provisioningDeadlineSeconds": 120},
        ),
    ],
)
def test_only_an_edit_to_what_failed_a_job_revives_it(failed, idle_edit, edit):
    world = failed()
    world.wait(10_000)

    world.edit(**idle_edit)
    assert world.status["phase"] == "Failed"
    world.edit(**edit)

    assert world.standing[1] == "Starting"
    assert not {"failure", "completionTime"} & world.status.keys()
    assert [stage["attempts"] for stage in world.status["stages"]][-1] == 2
    assert world.writes.count("create prepare") == 1


def test_an_edit_to_the_pods_replaces_those_that_wait_and_spares_those_that_work():
    waiting, working = World().advance_to("ray"), calibrating()
    for world in (waiting, working):
        world.edit(pods={"calibrate": {"nodeSelector": {"pool": "other"}}})
        world.wait(2)

    (group,) = waiting.resources["ray"]["spec"]["workerGroupSpecs"]
    assert group["template"]["spec"]["nodeSelector"] == {"pool": "other"}
    assert (waiting.attempts_and_faults("calibrate"), working.attempts_and_faults("calibrate")) == (
        (2, 0),
        (1, 0),
    )


@pytest.mark.parametrize("queued", [False, True])
def test_a_driver_that_cannot_start_does_not_hold_the_gpus_for_ever(queued):
    world = World().advance_to("calibrate")
    if queued:
        world.resources["calibrate"]["spec"]["suspend"] = True
        world.reconcile()
    else:
        world.add_pod("calibrate", {"phase": "Pending"})
    world.wait(1800)

    assert world.standing == ("Failed", "ProvisioningTimedOut")
    assert "ray" not in world.resources


def test_time_in_kueue_is_not_provisioning():
    world = World(provisioningDeadlineSeconds=60).advance_to("ray")
    world.resources["ray"]["spec"]["suspend"] = True
    world.reconcile()
    world.wait(86_400)
    assert world.standing == ("Provisioning", "Queued")

    world.resources["ray"]["spec"]["suspend"] = False
    world.reconcile()
    world.wait(59)
    assert world.standing == ("Provisioning", "Starting")
    world.wait(1)
    assert world.standing == ("Failed", "ProvisioningTimedOut")


def test_time_waiting_for_a_gang_is_not_provisioning():
    world = World(pods={"schedulerName": "volcano"}).advance_to("ray")
    unplaced = [condition("PodScheduled", "False", "pod group is not ready")]
    world.add_pod("ray", {"phase": "Pending", "conditions": unplaced})
    world.wait(86_400)

    assert world.standing == ("Provisioning", "Queued")
    assert "pod group is not ready" in world.message


def test_a_cluster_that_its_queue_takes_back_keeps_its_place_and_gets_a_new_driver():
    world = calibrating(backoffLimit=0)
    world.resources["ray"]["spec"]["suspend"] = True
    world.pods[:] = world.pods_of("driver")
    world.fail("calibrate", fault("WorkerFault"))
    assert world.standing == ("Provisioning", "Queued")

    world.wait(600)
    world.resources["ray"]["spec"]["suspend"] = False
    world.finish("ray")

    assert (world.writes.count("create ray"), world.writes.count("create calibrate")) == (1, 2)
    assert (world.status["phase"], world.attempts_and_faults("calibrate")) == (
        "Calibrating",
        (1, 0),
    )


def test_an_eviction_for_memory_is_a_fault_though_the_job_would_ignore_it():
    world = World(backoffLimit=0).advance_to("merge")
    evicted = {"reason": "Evicted", "message": "The node was low on resource: memory."}
    world.add_pod("merge", exited(137) | evicted | {"conditions": [condition("DisruptionTarget")]})

    assert world.standing == ("Failed", "OutOfMemory")
    assert "merge" not in world.resources


def test_workers_that_keep_vanishing_with_no_work_done_become_a_fault():
    world = calibrating(backoffLimit=0)
    for _ in range(3):
        preempt_workers(world)
        assert world.standing == ("Provisioning", "Interrupted")
        world.wait(2)
        world.finish("ray")
    preempt_workers(world)

    assert world.standing == ("Failed", "WorkerFault")
    assert "evicted for memory or disk" in world.message


@pytest.mark.parametrize(("cluster", "stage"), [("ray", "calibrate"), ("vray", "verify")])
@pytest.mark.parametrize(
    ("stored", "faults"),
    [([True] * 5, 0), ([False] * 3 + [True] + [False] * 3, 0), ([True] + [False] * 4, 1)],
)
def test_lost_workers_are_a_fault_only_after_three_attempts_that_stored_nothing(
    cluster, stage, stored, faults
):
    """The operator never reaches this driver, and has only its termination message."""
    world = World(quantization=FP8, parallelism={"tensorParallel": 16}).advance_to(cluster)
    for progressed in stored:
        world.wait(2)
        world.finish(cluster)
        world.pods.remove(world.pods_of(stage)[0])
        failure = {"cause": "WorkerFault", "message": "every rank is lost"}
        world.fail(stage, exited(1, {"failure": failure, "progressed": progressed}))

    assert world.attempts_and_faults(stage) == (len(stored), faults)


def test_workers_that_crash_because_the_head_was_replaced_cost_no_retry():
    world = World(backoffLimit=0).advance_to("ray")
    world.add_pod("head", RUNNING)
    worker = world.add_pod("ray", RUNNING)
    world.wait(60)
    replace_head(world)
    worker["status"] = restarted(after=exited(1))
    world.reconcile()

    assert world.standing == ("Provisioning", "Interrupted")


def test_a_node_that_dies_under_a_pod_that_is_still_starting_ends_the_attempt():
    world = World().advance_to("merge")
    pod = world.add_pod("merge", {"phase": "Pending"})
    pod["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.wait(31)

    assert world.standing == ("Merging", "Interrupted")


def test_an_upgrade_revives_no_job():
    world = World().advance_to("prepare")
    world.fail("prepare", fault("StorageDenied", code=2))
    world.installation = replace(world.installation, worker_image="worker:2")
    world.reconcile()

    assert world.standing == ("Failed", "StorageDenied")


def test_an_edit_rescues_the_quantizer_that_has_yet_to_start():
    world = World(quantization={"scheme": "fp8-static", "parallelism": 2}).advance_to("quantize")
    world.add_pod("quantize", exited(0))
    world.add_pod("quantize", {"phase": "Pending"})
    world.edit(pods={"quantize": MORE_MEMORY})

    assert world.standing == ("Quantizing", "Interrupted")


def test_an_edit_made_while_a_resource_is_being_created_is_not_lost():
    world = World()
    world.errors["status"] = ApiError(409, "the object has been modified")
    world.reconcile()
    world.errors.clear()
    world.edit(pods=MORE_MEMORY)
    world.wait(2)

    assert "64Gi" in str(world.resources["prepare"])
