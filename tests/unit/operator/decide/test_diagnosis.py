"""A job that waits or fails says why."""

from dataclasses import replace

import pytest

from quantcal_operator.controller.client import ApiError
from tests.unit.operator.world import World, condition, exited, fault

NO_GPUS = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."
UNSCHEDULABLE = {"phase": "Pending", "conditions": [condition("PodScheduled", "False", NO_GPUS)]}
STORAGE_FAULT = fault("StorageFault", message="connection reset")
NOT_FINITE = fault("NotFinite", code=2, message="NaN in layer 1")


def waiting(reason, message=""):
    state = {"waiting": {"reason": reason, "message": message}}
    return {"phase": "Pending", "initContainerStatuses": [{"name": "init", "state": state}]}


@pytest.mark.parametrize(
    ("resource", "pod", "reason", "words"),
    [
        ("ray", UNSCHEDULABLE, "Unschedulable", NO_GPUS),
        ("merge", UNSCHEDULABLE, "Unschedulable", NO_GPUS),
        ("ray", waiting("ErrImagePull", "no such image"), "ContainerNotStarting", "no such image"),
        ("prepare", waiting("ContainerCreating"), "Starting", "Waiting for the pods of Job"),
        ("prepare", {"phase": "Running"}, "Running", "is running"),
        ("calibrate", NOT_FINITE, "Running", "is running"),
    ],
)
def test_a_pod_s_state_reaches_the_status(resource, pod, reason, words):
    world = World().advance_to(resource)
    phase = world.status["phase"]
    world.add_pod(resource, pod)

    assert world.standing == (phase, reason)
    assert words in world.message


def test_a_replacement_worker_with_no_gpu_is_reported_during_calibration():
    world = World().advance_to("calibrate")
    world.add_pod("calibrate", {"phase": "Running"})
    world.add_pod("ray", UNSCHEDULABLE)

    assert world.standing == ("Calibrating", "Unschedulable")


def test_the_deadline_s_message_keeps_the_scheduler_s():
    world = World(activeDeadlineSeconds=60).advance_to("ray")
    world.add_pod("ray", UNSCHEDULABLE)
    world.wait(60)

    assert NO_GPUS in world.status["failure"]["message"]
    assert world.events[-2:] == [("Warning", "Unschedulable"), ("Warning", "DeadlineExceeded")]


@pytest.mark.parametrize(
    ("pods", "cause", "words"),
    [
        ([NOT_FINITE], "NotFinite", "NaN in layer 1"),
        ([NOT_FINITE, exited(143)], "NotFinite", "NaN in layer 1"),
        ([exited(1), STORAGE_FAULT], "StorageFault", "connection reset"),
        ([exited(137, reason="OOMKilled")], "OutOfMemory", "spec.pods.driver.resources"),
        ([exited(2, "not an outcome")], "PodFailed", "exited with code 2"),
        ([exited(137) | {"message": "low on storage"}], "PodFailed", "low on storage"),
        ([], "PodFailed", "was deleted"),
    ],
)
def test_a_failed_stage_names_its_cause_and_frees_the_gpus(pods, cause, words):
    world = World(backoffLimit=0).advance_to("calibrate")
    world.fail("calibrate", *pods)

    assert world.standing == ("Failed", cause)
    assert world.status["failure"]["cause"] == cause
    assert words in world.status["failure"]["message"]
    assert set(world.resources) == {"prepare", "calibrate"}


def test_a_pod_that_its_job_stopped_does_not_hide_the_cause():
    world = World(backoffLimit=0).advance_to("merge")
    world.add_pod("merge", STORAGE_FAULT)
    world.add_pod("merge", exited(143))
    world.pods[-1]["metadata"]["deletionTimestamp"] = world.now.isoformat()
    world.set_status("merge", condition("FailureTarget"))

    assert world.standing == ("Failed", "StorageFault")


def test_a_prepare_that_leaves_no_plan_fails_instead_of_looping():
    world = World().advance_to("prepare")
    world.add_pod("prepare", exited(0))
    world.set_status("prepare", condition("Complete"))

    assert world.standing == ("Failed", "PodFailed")
    assert "left no plan" in world.message


@pytest.mark.parametrize(
    ("error", "reason", "words"),
    [
        (ApiError(404, "page not found"), "KubeRayMissing", "install the KubeRay operator"),
        (ApiError(403, "exceeded quota"), "CreationRefused", "exceeded quota"),
    ],
)
def test_a_refused_resource_is_reported_once_and_tried_again(error, reason, words):
    world = World().advance_to("prepare")
    world.errors["RayCluster"] = error
    world.finish("prepare")
    writes = len(world.writes)

    assert world.wait(60) is not None
    assert world.standing == ("Provisioning", reason)
    assert words in world.message
    assert len(world.writes) == writes

    world.errors.clear()
    world.reconcile()
    assert "ray" in world.resources


def test_a_pod_that_kuberay_cannot_create_is_reported():
    world = World().advance_to("ray")
    world.set_status("ray", condition("ReplicaFailure", message="exceeded quota: gpus"))

    assert (world.standing[1], world.message) == ("CreationRefused", "exceeded quota: gpus")


def test_a_spec_that_the_models_refuse_fails_by_name():
    world = World(engine={"devise": "cpu"})
    world.reconcile()

    assert (world.standing[1], world.message) == ("InvalidSpec", "engine.devise: unknown field")
    assert world.resources == {}


def test_a_quota_that_refuses_a_job_s_pod_is_reported_once_whatever_the_pod_s_name():
    world = World().advance_to("prepare")
    name = world.resources["prepare"]["metadata"]["name"]
    world.warnings[name] = ['Error creating: pods "a-x1" is forbidden: exceeded quota: cpu']
    world.wait(15)
    writes = len(world.writes)
    world.warnings[name] = ['Error creating: pods "a-y2" is forbidden: exceeded quota: cpu']
    world.wait(15)

    assert world.standing == ("Preparing", "CreationRefused")
    assert "exceeded quota: cpu" in world.message
    assert len(world.writes) == writes


def test_a_job_s_warning_of_its_own_end_is_no_refusal():
    world = World().advance_to("prepare")
    world.warnings[world.resources["prepare"]["metadata"]["name"]] = ["Job has failed indexes"]
    world.wait(15)

    assert world.standing == ("Preparing", "Starting")


def test_a_volume_that_will_not_mount_is_reported():
    world = World().advance_to("merge")
    pod = world.add_pod("merge", waiting("ContainerCreating"))
    pod["spec"]["nodeName"] = "node1"
    world.warnings[pod["metadata"]["name"]] = ["Multi-Attach error for volume cache"]
    world.wait(15)

    assert world.standing == ("Merging", "ContainerNotStarting")
    assert "Multi-Attach error" in world.message


def test_no_cluster_is_created_without_its_network_policy():
    world = World().advance_to("prepare")
    world.errors["NetworkPolicy"] = ApiError(403, "networkpolicies is forbidden")
    world.finish("prepare")

    assert world.standing == ("Provisioning", "CreationRefused")
    assert "ray" not in world.resources


@pytest.mark.parametrize(
    ("spec", "allowance", "words"),
    [
        (
            {"model": {"uri": "hf://a/b", "trustRemoteCode": True}},
            {"allow_remote_code": True},
            "allowRemoteCode",
        ),
        ({"pods": {"rdma": True}}, {"allow_rdma": True}, "allowRdma"),
        (
            {"pods": {"merge": {"image": "elsewhere/worker:1"}}},
            {"allowed_images": ("ours/*", "elsewhere/worker:?")},
            "elsewhere/worker:1",
        ),
    ],
)
def test_what_the_chart_forbids_starts_nothing_until_it_is_allowed(spec, allowance, words):
    world = World(**spec)
    world.installation = replace(world.installation, allowed_images=("ours/*",))
    world.reconcile()

    assert world.standing == ("Failed", "Forbidden")
    assert words in world.message
    assert world.resources == {}

    world.installation = replace(world.installation, **allowance)
    world.reconcile()
    assert world.standing == ("Preparing", "Starting")
