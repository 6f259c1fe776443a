"""A job waits in Kueue's queue, and gives its GPUs back when the queue asks for them."""

import json
import time

import pytest

from tests.cluster.jobs.inputs import ON_CPU, Gate, pods_with


@pytest.mark.kueue
def test_kueue_holds_admits_and_takes_back_a_job_s_gpus_and_is_never_fought(
    cluster, namespace, submit, site
):
    with cluster.kueue() as queue:
        labels = queue(namespace, held=True)
        gate = Gate(site, "queued")
        pods = pods_with(TEST_STUB="1", **gate.variables) | {"labels": labels}
        job = submit("queued", engine=ON_CPU, pods=pods)
        job.wait_for("Preparing", "Queued")

        queue(namespace, gpus=8)
        job.wait_for("Calibrating", "Running", timeout=300)
        (ray,) = job.children("rayclusters")
        workloads = cluster.items("workloads", namespace)
        (workload,) = (w for w in workloads if w["metadata"]["name"].startswith("raycluster-"))

        def set_active(active):
            patch = json.dumps({"spec": {"active": active}})
            target = [f"workload/{workload['metadata']['name']}", f"--namespace={namespace}"]
            cluster.kubectl("patch", *target, "--type=merge", f"--patch={patch}")

        set_active(False)
        job.wait_for("Provisioning", "Queued")
        job.wait_until_gpus_are_free()
        job.edit(provisioningDeadlineSeconds=1)
        time.sleep(5)
        job.edit(provisioningDeadlineSeconds=600)
        assert [c["metadata"]["uid"] for c in job.children("rayclusters")] == [
            ray["metadata"]["uid"]
        ]

        gate.allow_units(job.status()["plan"]["units"])
        set_active(True)
        job.wait_for("Succeeded", timeout=400)
        assert job.stage("calibrate")["attempts"] == 1
        assert len(workloads) == 2, "prepare and the RayCluster, and not the driver"
