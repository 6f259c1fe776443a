"""CalibrationJobs under the installed operator, in namespaces that enforce `restricted`."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.cluster.product import Job, installed
from tests.support.models import write_tiny_model, write_token_rows

LENGTHS = [60, 50, 64, 40] * 4
FP8 = {"scheme": "fp8-static", "kvCache": {}}
ON_CPU = {"device": "cpu", "maxBatchedTokens": 64}
PODS = {
    "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}},
    "claims": [{"name": "site"}],
    "env": [{"name": "PYTHONPATH", "value": "/mnt/claims/site"}],
}


@pytest.fixture(scope="module", autouse=True)
def operator(cluster):
    with installed(cluster):
        yield


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_tiny_model(folder / "tiny", "qwen3")
    write_tiny_model(folder / "wide", "llama", num_attention_heads=16, head_dim=8)
    write_token_rows(folder / "rows.jsonl", LENGTHS)
    (folder / "malformed.jsonl").write_text('{"input_ids": [5, 6]}\n{"input_ids": [5,\n')
    for file in folder.rglob("*.safetensors"):
        file.chmod(0o644)  # Pods read these as another user.
    return folder


@pytest.fixture(scope="module")
def bucket(cluster, inputs):
    uri = cluster.s3.make_bucket()
    cluster.s3.upload(inputs, uri)
    return uri


@pytest.fixture
def submit(cluster, namespace, bucket, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copy(Path(__file__).parents[1] / "support/ray_site/sitecustomize.py", site)
    cluster.claim("site", namespace, site)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}}
    cluster.apply(secret | {"stringData": cluster.s3.credentials}, namespace)

    def submit(name, **fields):
        spec = {
            "model": {"uri": f"{bucket}/tiny"},
            "dataset": {"uri": f"{bucket}/rows.jsonl", "samples": len(LENGTHS)},
            "output": {"uri": f"{bucket}/out/{name}"},
            "storage": {"secretName": "s3", "endpoint": cluster.s3.endpoint},
            "pods": PODS,
            "backoffLimit": 0,
        }
        return Job(cluster, namespace, name, spec | fields)

    return submit


def gpus_of(pod):
    return int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu", 0))


def replica_and_host(pod):
    labels = pod["metadata"]["labels"]
    return labels["ray.io/worker-group-replica-index"], labels["ray.io/replica-host-index"]


def placed(job):
    return [pod for pod in job.children("pods", "calibrate") if pod["spec"].get("nodeName")]


def wait_until_ray_is_gone(job, timeout):
    def gone():
        return not job.children("rayclusters") and not job.children("pods", "calibrate")

    job.cluster.wait_until(gone, "the Ray pods to go", timeout=timeout)


def test_a_job_goes_from_apply_to_a_checkpoint_in_object_storage(cluster, submit, bucket, tmp_path):
    spec = {
        "engine": ON_CPU,
        "parallelism": {"dataParallel": 2},
        "calibration": {"kvCache": {"search": {}}},
        "quantization": FP8 | {"parallelism": 2},
    }
    job = submit("3.tiny", **spec)

    job.wait_for("Calibrating", timeout=300)
    assert len(placed(job)) == 2
    cluster.wait_until(lambda: not job.children("rayclusters"), "the RayCluster to go", timeout=400)
    assert "merge" not in job.status()["completedStages"]
    job.wait_for("Quantizing")
    job.kubectl("wait", "--for=condition=Ready", "--timeout=120s")

    status = job.status()
    assert (status["plan"]["samples"], status["plan"]["tokens"]) == (len(LENGTHS), sum(LENGTHS))
    assert status["plan"]["units"] > 2
    assert status["outputs"]["model"] == f"{bucket}/out/3.tiny/model"
    phases = ["Preparing", "Provisioning", "Calibrating", "Merging", "Quantizing", "Succeeded"]
    assert job.events() == phases

    artifacts = cluster.s3.download(status["outputs"]["calibration"], tmp_path / "calibration")
    assert json.loads((artifacts / "manifest.json").read_text())["tokens"] == sum(LENGTHS)
    ranges = json.loads((artifacts / "activation_stats.json").read_text())
    assert ranges["model.layers.1.mlp.down_proj"]["max"] > 0

    checkpoint = cluster.s3.download(status["outputs"]["model"], tmp_path / "model")
    assert "quantization_config" in json.loads((checkpoint / "config.json").read_text())
    types = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            types |= {name: tensors.get_slice(name).get_dtype() for name in tensors.offset_keys()}
    assert types["model.layers.1.mlp.down_proj.weight"] == "F8_E4M3"
    assert "model.layers.1.self_attn.k_scale" in types

    again = submit("again", output={"uri": f"{bucket}/out/3.tiny"}, **spec)
    again.wait_for("Succeeded")
    assert again.events() == ["Preparing", "Merging", "Quantizing", "Succeeded"]


def test_a_job_runs_on_claims_alone(cluster, namespace, submit, inputs, tmp_path):
    cluster.claim("inputs", namespace, inputs)
    cluster.claim("results", namespace, tmp_path)
    job = submit(
        "claims",
        model={"uri": "pvc://inputs/tiny"},
        dataset={"uri": "pvc://inputs/rows.jsonl", "samples": 4},
        output={"uri": "pvc://results/run"},
        storage={},
        engine=ON_CPU,
        quantization=FP8,
    )

    job.wait_for("Succeeded", timeout=600)

    manifest = json.loads((tmp_path / "run/calibration/manifest.json").read_text())
    assert manifest["tokens"] == sum(LENGTHS[:4])
    assert (tmp_path / "run/model/config.json").exists()


def test_a_cache_claim_is_filled_before_ray_starts_and_then_only_read(
    cluster, namespace, submit, bucket, inputs, tmp_path
):
    cluster.claim("cache", namespace, tmp_path)
    model = {"uri": f"{bucket}/tiny", "cacheClaim": "cache"}
    job = submit("cached", model=model, engine=ON_CPU, quantization=FP8)

    job.wait_for("Provisioning")
    (cached,) = tmp_path.rglob("model.safetensors")
    assert cached.read_bytes() == (inputs / "tiny/model.safetensors").read_bytes()

    job.wait_for("Succeeded", timeout=600)


def test_the_scheduler_places_the_gpus_and_suspend_frees_them_until_resume(cluster, submit):
    job = submit("placed", parallelism={"dataParallel": 4, "tensorParallel": 2})

    cluster.wait_until(lambda: len(placed(job)) == 4, "four workers to be placed")
    placement = sorted((pod["spec"]["nodeName"], gpus_of(pod)) for pod in placed(job))
    assert placement == [("node1", 2), ("node1", 2), ("node2", 2), ("node2", 2)]

    job.edit(suspend=True)
    job.wait_for("Suspended")
    wait_until_ray_is_gone(job, timeout=30)

    job.edit(suspend=False)
    cluster.wait_until(lambda: len(placed(job)) == 4, "four workers to be placed again")
    assert job.events().count("Preparing") == 1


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
        seats = {replica_and_host(pod) for pod in job.children("pods", "calibrate")}
        assert seats == {(replica, host) for replica in "0123" for host in "01"}
        assert [gpus_of(pod) for pod in placed(job)] == [8, 8]

        job.edit(activeDeadlineSeconds=1)
        failed = job.wait_for("Failed", "DeadlineExceeded")
        assert "Insufficient nvidia.com/gpu" in failed["message"]
        wait_until_ray_is_gone(job, timeout=30)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("InvalidModel", "/absent"),
        ("InvalidDataset", "malformed.jsonl"),
        ("InvalidParallelism", "tensorParallel"),
    ],
)
def test_bad_input_fails_in_the_worker_s_words_with_no_retry_and_no_gpu_pod(
    cluster, namespace, submit, bucket, cause, words
):
    mistakes = {
        "InvalidModel": {"model": {"uri": f"{bucket}/absent"}},
        "InvalidDataset": {"dataset": {"uri": f"{bucket}/malformed.jsonl"}},
        "InvalidParallelism": {"parallelism": {"tensorParallel": 3}},
    }
    job = submit("bad", backoffLimit=3, **mistakes[cause])

    job.wait_for("Failed", cause)

    assert words in job.status()["failure"]["message"]
    assert job.events() == ["Preparing", cause]
    (only,) = cluster.items("pods", namespace)
    assert gpus_of(only) == 0
    assert only["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 2


def test_a_job_that_cannot_start_says_why_and_takes_its_pods_with_it(cluster, submit):
    job = submit("stuck", pods={"affinity": {"nodeAfinity": {}}}, storage={"secretName": "absent"})
    assert "nodeAfinity" in job.wait_for("Preparing", "CreationRefused")["message"]

    job.edit(pods={"affinity": None})
    stuck = job.wait_for("Preparing", "ContainerNotStarting")
    assert 'secret "absent" not found' in stuck["message"]

    job.kubectl("delete")
    cluster.wait_until(lambda: not job.children("pods"), "its pods to go", timeout=60)


def test_a_job_waits_for_kuberay_and_says_so(cluster, submit):
    with cluster.without_kuberay():
        job = submit("early")
        job.wait_for("Provisioning", "KubeRayMissing")

    cluster.wait_until(lambda: placed(job), "a worker to be placed")
