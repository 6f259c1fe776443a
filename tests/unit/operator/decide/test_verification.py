"""The verify stage: which pods it gets, and what becomes of its outcome."""

from dataclasses import replace

import pytest

from quantcal_api.progress import Progress
from tests.unit.operator.world import ACCURACY, FP8, PLAN, RUNNING, World, condition, exited, fault

ONE_HOST = {"dataParallel": 3, "tensorParallel": 4}
TWO_HOSTS = {"dataParallel": 3, "tensorParallel": 16}
UNPUBLISHED = {"calibration": "s3://artifacts/tiny/calibration"}
REPORT = {"report": "s3://artifacts/tiny/report.html"}
MODEL = {"model": "s3://artifacts/tiny/model"}

either_width = pytest.mark.parametrize("parallelism", [ONE_HOST, TWO_HOSTS], ids=["Job", "Ray"])


def verifying(parallelism=ONE_HOST, point="verify", **spec):
    return World(quantization=FP8, parallelism=parallelism, **spec).advance_to(point)


def writes_after_quantize(world):
    writes = world.resource_writes
    return writes[writes.index("create quantize") + 1 :]


def container(world):
    return world.resources["verify"]["spec"]["template"]["spec"]["containers"][0]


@either_width
def test_the_checkpoint_is_an_output_only_once_it_has_passed(parallelism):
    world = verifying(parallelism)
    assert (world.status["phase"], world.status["outputs"]) == ("Verifying", UNPUBLISHED)

    world.finish("verify")
    world.edit(cleanupAfterSeconds=0)
    world.collect_garbage()

    assert (world.status["phase"], world.pods) == ("Succeeded", [])
    assert world.status["outputs"] == UNPUBLISHED | MODEL | REPORT
    assert world.status["accuracy"] == ACCURACY
    assert [reason for _, reason in world.events[-3:]] == ["Quantizing", "Verifying", "Succeeded"]


@pytest.mark.parametrize("served", [True, False])
def test_the_status_says_whether_an_engine_served_the_checkpoint(served):
    world = verifying()
    world.add_pod("verify", exited(0, {"accuracy": ACCURACY | {"served": served}}))
    world.set_status("verify", condition("Complete"))
    at_first = world.message
    world.edit(cleanupAfterSeconds=0)
    world.collect_garbage()

    assert (world.standing, world.pods) == (("Succeeded", "Succeeded"), [])
    assert world.status["accuracy"]["served"] is served
    assert ("only emulated" not in at_first, world.message) == (served, at_first)


def test_the_kl_is_kept_exact_and_shown_rounded():
    world = verifying()
    world.add_pod("verify", exited(0, {"accuracy": ACCURACY | {"kl": 0.022849731445312}}))

    assert (world.status["accuracy"]["kl"], world.status["roundedKl"]) == (
        0.022849731445312,
        0.0228,
    )


def test_a_replacement_names_no_output_of_the_job_that_it_replaces(monkeypatch):
    monkeypatch.setitem(PLAN, "replaces", True)
    world = verifying()
    assert "outputs" not in world.status

    world.finish("verify")
    assert world.status["outputs"] == UNPUBLISHED | MODEL | REPORT


@pytest.mark.parametrize("reused", [None, "s3://artifacts/old/calibration"])
def test_a_rejected_replacement_points_at_its_staged_report(monkeypatch, reused):
    monkeypatch.setitem(PLAN, "replaces", True)
    world = verifying(calibration={"from": reused})
    world.fail("verify", fault("KlTooHigh", code=3))

    outputs = world.status["outputs"]
    assert outputs["report"] == "s3://artifacts/tiny/work/next/report.html"
    assert (outputs.get("calibration"), outputs.get("model")) == (reused, None)


def test_with_verification_off_the_quantizer_publishes():
    world = verifying(point=None, verification={"enabled": False})

    assert (world.status["phase"], writes_after_quantize(world)) == ("Succeeded", [])
    assert world.status["outputs"] == UNPUBLISHED | MODEL | REPORT
    assert "accuracy" not in world.status


@pytest.mark.parametrize(("checkpoint_width", "gpus"), [(None, 4), (2, 4), (8, 8)])
def test_a_replica_that_fits_a_host_is_one_pod_wide_enough_for_both_models(checkpoint_width, gpus):
    world = verifying(verification={"tensorParallel": checkpoint_width})
    world.add_pod("verify", RUNNING)

    assert (writes_after_quantize(world), world.status["gpus"]) == (["create verify"], gpus)
    assert container(world)["args"] == [
        *("verify", "/etc/quantcal/job.json", "--outcome-file", "/dev/termination-log")
    ]


def test_a_replica_that_spans_hosts_gets_a_cluster_of_its_own_and_gives_it_back():
    world = verifying(TWO_HOSTS)
    world.add_pod("verify", RUNNING)
    name = world.resources["vray"]["metadata"]["name"]

    assert (len(world.pods_of("verify")), world.status["gpus"]) == (2, 16)
    assert container(world)["resources"]["limits"] == {}
    assert container(world)["args"][4:] == [
        *("--ray-address", f"{name}-head-svc:6379", "--wait-for-nodes", "600")
    ]
    token = {"secretKeyRef": {"name": name, "key": "auth_token"}}
    assert {"name": "RAY_AUTH_TOKEN", "valueFrom": token} in container(world)["env"]

    world.finish("verify")
    assert writes_after_quantize(world) == [
        "create policy",
        "create vray",
        "create verify",
        "delete vray",
    ]
    assert world.status["gpus"] == 0


def test_a_job_that_calibrated_nothing_still_guards_its_cluster():
    world = verifying(TWO_HOSTS, calibration={"from": "s3://artifacts/old/calibration"})

    assert writes_after_quantize(world) == ["create policy", "create vray", "create verify"]


@either_width
def test_stored_measurements_are_judged_with_no_gpu_and_away_from_their_nodes(
    parallelism, monkeypatch
):
    monkeypatch.setitem(PLAN, "measured", True)
    queue = {"kueue.x-k8s.io/queue-name": "all"}
    on_gpus = {"nodeSelector": {"pool": "h100"}}
    world = verifying(parallelism, pods={"labels": queue, "calibrate": on_gpus, "verify": on_gpus})
    pod = world.add_pod("verify", RUNNING)

    assert (writes_after_quantize(world), world.status["gpus"]) == (["create verify"], 0)
    assert "nodeSelector" not in pod["spec"]
    assert "--ray-address" not in container(world)["args"]
    assert queue.items() <= world.resources["verify"]["metadata"]["labels"].items()
    world.finish("verify")
    assert (world.status["phase"], world.status["accuracy"]) == ("Succeeded", ACCURACY)


@either_width
@pytest.mark.parametrize(("cause", "accuracy"), [("KlTooHigh", ACCURACY), ("TensorMissing", None)])
def test_a_rejection_is_final_whatever_is_edited_and_leaves_a_report(parallelism, cause, accuracy):
    world = verifying(parallelism)
    failure = {"cause": cause, "message": "0.02 is above the limit of 0.01"}
    world.fail("verify", exited(3, {"failure": failure, "accuracy": accuracy}))
    world.edit(backoffLimit=100, pods={"image": "other"}, activeDeadlineSeconds=10**6)
    world.wait(3600)

    assert (world.standing, world.message) == (("Failed", cause), failure["message"])
    assert world.status["conditions"][1]["type"] == "Stalled"
    assert (world.stage("verify")["attempts"], world.status["gpus"]) == (1, 0)
    assert world.status["outputs"] == UNPUBLISHED | REPORT
    assert world.status.get("accuracy") == accuracy
    assert "vray" not in world.resources


@pytest.mark.parametrize(("parallelism", "first"), [(ONE_HOST, "verify"), (TWO_HOSTS, "vray")])
def test_a_fault_is_retried_and_promises_no_report(parallelism, first):
    world = verifying(parallelism, backoffLimit=0)
    world.fail("verify", fault("WorkerFault"))
    assert (world.standing, world.status["outputs"]) == (("Failed", "WorkerFault"), UNPUBLISHED)

    world.edit(backoffLimit=1)

    assert (world.standing, world.attempts_and_faults("verify")) == (
        ("Verifying", "Starting"),
        (2, 1),
    )
    assert world.resources[first]["metadata"]["name"].endswith("-2")


def test_larger_gpus_for_calibration_revive_a_verification_that_ran_out_of_memory():
    world = verifying()
    world.fail("verify", fault("OutOfGpuMemory", code=2))
    world.edit(pods={"driver": {"nodeSelector": {"pool": "h200"}}})
    assert world.standing == ("Failed", "OutOfGpuMemory")

    world.edit(pods={"calibrate": {"nodeSelector": {"pool": "h200"}}})
    assert world.standing == ("Verifying", "Starting")


def test_an_old_driver_ends_the_job_at_once_and_other_nodes_revive_it():
    world = verifying()
    world.fail("verify", fault("CudaUnavailable", code=2))
    assert world.standing == ("Failed", "CudaUnavailable")

    world.edit(pods={"verify": {"nodeSelector": {"driver": "latest"}}})
    assert world.standing == ("Verifying", "Starting")


def test_the_loss_of_the_head_costs_no_retry():
    world = verifying(TWO_HOSTS, backoffLimit=0)
    world.pods.remove(world.pods_of("head")[0])
    world.wait(1)
    assert world.standing == ("Verifying", "Interrupted")

    world.collect_garbage()
    world.wait(2)
    assert ("vray" in world.resources, world.attempts_and_faults("verify")) == (True, (2, 0))


@pytest.mark.parametrize(("parallelism", "first"), [(ONE_HOST, "verify"), (TWO_HOSTS, "vray")])
def test_a_resumed_job_waits_for_the_gpus_of_its_last_attempt(parallelism, first):
    world = verifying(parallelism)
    world.add_pod("verify", RUNNING)
    world.edit(suspend=True)
    world.edit(suspend=False)

    assert first not in world.resources
    world.collect_garbage()
    assert first in world.resources


def test_a_cluster_that_does_not_come_up_is_freed_at_the_deadline():
    world = verifying(TWO_HOSTS, point="vray")
    world.add_pod("vray", RUNNING)
    world.set_status("vray", condition("RayClusterProvisioned"))
    world.wait(1800)

    assert world.standing == ("Failed", "ProvisioningTimedOut")
    assert writes_after_quantize(world) == ["create policy", "create vray", "delete vray"]


def test_a_lone_pod_may_wait_for_gpus_but_not_hold_them_idle():
    world = verifying()
    pod = world.add_pod("verify", {"phase": "Pending"})
    world.wait(86_400)
    pod["spec"]["nodeName"] = "node1"
    world.reconcile()
    world.wait(1799)
    assert world.standing == ("Verifying", "Starting")

    world.wait(1)
    assert (world.standing[1], "verify" in world.resources) == ("ProvisioningTimedOut", False)


def test_the_driver_of_verification_is_not_asked_for_progress():
    world = verifying(TWO_HOSTS)
    world.add_pod("verify", RUNNING)
    world.progress = Progress(samples_done=1)
    world.wait(60)

    assert (world.asked, world.status["progress"]["summary"]) == (0, "8/8")


def test_an_image_for_verification_must_be_allowed_too():
    world = World(quantization=FP8, pods={"verify": {"image": "elsewhere/worker:1"}})
    world.installation = replace(world.installation, allowed_images=("ours/*",))
    world.reconcile()

    assert (world.standing, world.resources) == (("Failed", "Forbidden"), {})


def test_a_job_that_succeeded_before_an_upgrade_added_a_stage_stays_finished():
    world = verifying(point=None, verification={"enabled": False})
    world.edit(verification=None)

    assert (world.status["phase"], writes_after_quantize(world)) == ("Succeeded", [])
