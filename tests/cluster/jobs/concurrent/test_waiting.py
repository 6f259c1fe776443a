"""A job that waits says why, and holds no GPU beyond its deadline."""

from tests.cluster.jobs.inputs import IDLE_RAY
from tests.cluster.product import gpus_of


def replica_and_host(pod):
    labels = pod["metadata"]["labels"]
    return labels["ray.io/worker-group-replica-index"], labels["ray.io/replica-host-index"]


def test_wide_replicas_span_hosts_and_say_what_is_short_until_the_deadline(cluster, submit, bucket):
    with cluster.gpus(8):
        job = submit(
            "wide",
            model={"uri": f"{bucket}/wide"},
            engine={"dummyWeights": True},
            parallelism={"dataParallel": 4, "tensorParallel": 16, "gpusPerNode": 8},
        )

        waiting = job.wait_for("Provisioning", "Unschedulable")
        assert "Insufficient nvidia.com/gpu" in waiting["message"]
        cluster.wait_until(lambda: len(job.children("pods", "calibrate")) == 8, "eight workers")
        places = {replica_and_host(pod) for pod in job.children("pods", "calibrate")}
        assert places == {(replica, host) for replica in "0123" for host in "01"}
        assert [gpus_of(pod) for pod in job.gpu_pods()] == [8, 8]

        job.edit(activeDeadlineSeconds=1)
        failed = job.wait_for("Failed", "DeadlineExceeded")
        assert "Insufficient nvidia.com/gpu" in failed["message"]
        job.wait_until_gpus_are_free()


def test_of_4_gpus_wanted_the_3_that_exist_are_freed_at_the_deadline(cluster, submit):
    with cluster.gpus(3):
        pods = IDLE_RAY | {"calibrate": {"nodeSelector": {"kubernetes.io/hostname": "node1"}}}
        job = submit("short", parallelism={"dataParallel": 4}, pods=pods)
        waiting = job.wait_for("Provisioning", "Unschedulable")
        assert "Insufficient nvidia.com/gpu" in waiting["message"]
        cluster.wait_until(lambda: job.status()["gpus"] == 3, "three GPUs to be held")

        job.edit(provisioningDeadlineSeconds=1)
        failed = job.wait_for("Failed", "ProvisioningTimedOut")
        assert "Insufficient nvidia.com/gpu" in failed["message"]
        job.wait_until_gpus_are_free()

        job.edit(provisioningDeadlineSeconds=600)
        job.wait_for("Provisioning", "Unschedulable")


def test_a_job_that_cannot_start_says_why_at_each_obstacle(cluster, namespace, submit):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}}
    cluster.apply(quota | {"spec": {"hard": {"pods": "0"}}}, namespace)
    job = submit("stuck", pods={"affinity": {"nodeAfinity": {}}}, storage={"secretName": "absent"})

    def says(reason, words):
        def said():
            ready = job.status()["conditions"][0]
            return ready["reason"] == reason and words in ready["message"]

        job.wait_for("Preparing")
        cluster.wait_until(said, f"{reason}: {words}", timeout=60)

    says("CreationRefused", "nodeAfinity")
    job.edit(pods={"affinity": None})
    says("CreationRefused", "exceeded quota")
    cluster.kubectl("delete", "resourcequota/none", f"--namespace={namespace}")
    job.edit(pods={"claims": [{"name": "absent"}]})
    says("Unschedulable", 'persistentvolumeclaim "absent" not found')
    job.edit(pods={"claims": None, "image": "absent:1", "imagePullPolicy": "Never"})
    says("ContainerNotStarting", "ErrImageNeverPull")
    job.edit(pods={"image": None})
    says("ContainerNotStarting", 'secret "absent" not found')

    job.kubectl("delete")
    cluster.wait_until(lambda: not job.children("pods"), "its pods to go", timeout=60)
