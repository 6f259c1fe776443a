"""A job's GPU pods are placed with the rights that they need, and suspending it frees them."""

from tests.cluster.jobs.inputs import IDLE_RAY
from tests.cluster.product import gpus_of

IPC_LOCK = 14


def test_the_scheduler_places_the_gpus_and_suspending_frees_them(cluster, submit):
    job = submit("placed", parallelism={"dataParallel": 4, "tensorParallel": 2})

    cluster.wait_until(lambda: len(job.gpu_pods()) == 4, "four workers to be placed")
    placement = sorted((pod["spec"]["nodeName"], gpus_of(pod)) for pod in job.gpu_pods())
    assert placement == [("node1", 2), ("node1", 2), ("node2", 2), ("node2", 2)]
    cluster.wait_until(lambda: job.status()["gpus"] == 8, "the status to count them")

    job.edit(suspend=True)
    job.wait_until_gpus_are_free()
    job.wait_for("Suspended")

    job.edit(suspend=False)
    cluster.wait_until(lambda: len(job.gpu_pods()) == 4, "four workers to be placed again")
    assert job.events().count("Preparing") == 1


def test_rdma_needs_a_privileged_namespace_and_then_really_has_ipc_lock(cluster, namespace, submit):
    # No head can be placed, so a worker stays in its init container, which has the same rights.
    pods = IDLE_RAY | {"rdma": True, "head": {"nodeSelector": {"pool": "none"}}}
    job = submit("rdma", pods=pods)
    assert "violates PodSecurity" in job.wait_for("Provisioning", "CreationRefused")["message"]

    level = "pod-security.kubernetes.io/enforce=privileged"
    cluster.kubectl("label", "namespace", namespace, level, "--overwrite")
    (worker,) = cluster.wait_until(job.gpu_pods, "a worker")
    inside = [
        "exec",
        worker["metadata"]["name"],
        f"--namespace={namespace}",
        "--container=wait-gcs-ready",
    ]
    read = [*inside, "--", "grep", "CapEff", "/proc/self/status"]
    effective = cluster.wait_until(lambda: cluster.kubectl(*read).stdout, "its container")

    assert int(effective.split()[1], 16) >> IPC_LOCK & 1
