"""Who may reach a job's GPUs, and when they are given back."""

from tests.cluster.jobs.inputs import PODS
from tests.cluster.product import (
    gpus_of,
    operator_stopped,
)

IPC_LOCK = 14


def test_the_scheduler_places_the_gpus_and_suspend_and_delete_free_them(cluster, namespace, submit):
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

    with operator_stopped(cluster):
        job.kubectl("delete", "--timeout=10s")
        job.wait_until_gpus_are_free()


def test_a_pod_without_the_token_cannot_join_the_ray_cluster(cluster, namespace, submit):
    # No worker can be placed, so the head stays idle.
    job = submit("guarded", pods=PODS | {"calibrate": {"nodeSelector": {"pool": "none"}}})
    head = job.running_pod("head")
    cluster.kubectl(
        "wait",
        "--for=condition=Ready",
        f"pod/{head['metadata']['name']}",
        f"--namespace={namespace}",
        "--timeout=120s",
    )
    (ray,) = job.children("rayclusters")
    assert len(job.children("networkpolicies")) == 1

    (container,) = head["spec"]["containers"]
    others = [each for each in container["env"] if not each["name"].startswith("RAY_AUTH")]
    credentials = {
        "right": [each for each in container["env"] if each not in others],
        "none": [{"name": "RAY_AUTH_MODE", "value": "disabled"}],
        "wrong": [
            {"name": "RAY_AUTH_MODE", "value": "token"},
            {"name": "RAY_AUTH_TOKEN", "value": "0" * 64},
        ],
    }
    join = ["ray", "start", f"--address={ray['metadata']['name']}-head-svc:6379"]
    join += ["--node-ip-address=$(QUANTCAL_NODE_IP)", f"--object-store-memory={80 * 2**20}"]
    for name, variables in credentials.items():
        kept = {key: container[key] for key in ("name", "image", "securityContext", "volumeMounts")}
        visitor = kept | {"command": join, "env": others + variables}
        spec = {key: head["spec"][key] for key in ("securityContext", "volumes")}
        spec |= {"containers": [visitor], "restartPolicy": "Never"}
        metadata = {"name": name, "annotations": head["metadata"]["annotations"]}
        cluster.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace
        )

    for name in credentials:
        phase, log = cluster.ending(name, namespace)
        refused = "AuthenticationError" in log
        assert (phase, refused) == (
            ("Succeeded", False) if name == "right" else ("Failed", True)
        ), log


def test_rdma_needs_a_privileged_namespace_and_then_really_has_ipc_lock(cluster, namespace, submit):
    # No head can be placed, so a worker stays in its init container, which has the same rights.
    job = submit("rdma", pods=PODS | {"rdma": True, "head": {"nodeSelector": {"pool": "none"}}})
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
