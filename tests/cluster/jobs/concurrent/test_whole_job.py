"""The one job that runs real vLLM, and the jobs that start from its results. See `whole_job`."""

import json
import re

import pytest
from safetensors import safe_open

from tests.cluster.jobs.concurrent.whole_job import ROWS, report_at
from tests.cluster.jobs.inputs import LENGTHS, PODS
from tests.cluster.product import Job, document, exit_codes, gpus_of
from tests.cluster.testbed.admission import ASSIGNED_USER
from tests.support.decoding import decode


@pytest.fixture(scope="module")
def finished(whole_job):
    return whole_job.result()


@pytest.fixture
def namespace(finished):
    """Later jobs run beside the first, where its model's claim is."""
    return finished.job.namespace


@pytest.fixture
def submit(cluster, namespace, finished):
    """Submits a job like the first one, with no sidecar."""
    spec = finished.spec | {"pods": PODS}
    return lambda name, **fields: Job(cluster, namespace, name, spec | fields)


def phases_in(events):
    """Leaves out the warning about the second quantize pod, which waits while the first runs."""
    return [reason for reason in events if reason != "Unschedulable"]


def test_helm_waits_while_the_job_runs_and_returns_when_it_has_succeeded(finished):
    assert finished.helm_waited
    assert finished.status["phase"] == "Succeeded"
    finished.job.kubectl("wait", "--for=condition=Ready", "--timeout=5s")


def test_a_job_goes_from_apply_to_a_checkpoint_in_object_storage(finished, bucket):
    status, output = finished.status, finished.output
    phases = ["Preparing", "Provisioning", "Calibrating", "Merging", "Quantizing", "Verifying"]
    assert phases_in(finished.events) == [*phases, "Succeeded"]
    assert (finished.workers, finished.merged_with_gpus) == (1, False)
    tokens = sum(LENGTHS[:ROWS])
    assert (status["plan"]["samples"], status["plan"]["tokens"]) == (ROWS, tokens)
    assert status["plan"]["units"] > 2
    assert status["outputs"]["model"] == f"{bucket}/out/3.tiny/model"

    assert json.loads((output["calibration"] / "manifest.json").read_text())["tokens"] == tokens
    ranges = json.loads((output["calibration"] / "activation_stats.json").read_text())
    assert ranges["model.layers.1.mlp.down_proj"]["max"] > 0

    assert "quantization_config" in json.loads((output["model"] / "config.json").read_text())
    types = {}
    for file in output["model"].glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            types |= {name: tensors.get_slice(name).get_dtype() for name in tensors.offset_keys()}
    assert types["model.layers.1.mlp.down_proj.weight"] == "F8_E4M3"
    assert "model.layers.1.self_attn.k_scale" in types


def test_the_checkpoint_was_measured_and_kubectl_shows_its_kl(cluster, finished, bucket):
    job, report, status = finished.job, finished.report, finished.status
    assert report["passed"] is True
    assert status["accuracy"]["kl"] > 0
    for figure in ("kl", "perplexity", "basePerplexity"):
        assert status["accuracy"][figure] == pytest.approx(report[figure])
    assert status["outputs"]["report"] == f"{bucket}/out/3.tiny/report.html"
    assert "report.html" in cluster.s3.list(f"{bucket}/out/3.tiny")

    columns, row = map(str.split, job.kubectl("get", "--output=wide").stdout.splitlines())
    assert float(row[columns.index("KL")]) == float(f"{report['kl']:.3g}")
    assert status["accuracy"]["served"] is True


def test_every_pod_ran_under_the_assigned_user_id(finished):
    users = {pod["spec"]["securityContext"]["runAsUser"] for pod in finished.pods}
    assert users == {ASSIGNED_USER}


def test_sidecars_are_stopped_with_no_retry_and_the_logs_stay(cluster, finished):
    job = finished.job

    assert [exit_codes(pod) for pod in finished.pods] == [{"worker": 0, "sidecar": 143}] * 6
    assert {stage["attempts"] for stage in finished.status["stages"]} == {1}
    (driver,) = job.children("pods", "driver")
    assert cluster.kubectl("logs", driver["metadata"]["name"], "-n", job.namespace).stdout


def test_no_log_object_or_output_shows_a_credential(cluster, namespace, finished):
    logs = ["logs", "--selector=quantcal.dev/job", "--tail=-1"]
    objects = ["get", "calibrationjobs,jobs,pods,events", "--output=json"]
    shown = [cluster.kubectl(*each, f"--namespace={namespace}").stdout for each in (logs, objects)]
    files = [file for folder in finished.output.values() for file in folder.iterdir()]

    assert all("Merging" in text for text in shown)
    for content in (*map(str.encode, shown), *(file.read_bytes() for file in files)):
        assert cluster.s3.secret_key.encode() not in content


def test_applying_again_does_nothing_and_cleanup_leaves_only_the_job(cluster, namespace, finished):
    job = finished.job
    cluster.apply(document(job.name, finished.spec), namespace)
    assert job.status() == finished.status

    job.edit(cleanupAfterSeconds=0)
    cluster.wait_until(lambda: not job.children("jobs,pods"), "the children to be cleaned up")
    assert job.status()["phase"] == "Succeeded"


@pytest.mark.slow
def test_a_job_that_is_deleted_and_applied_again_starts_no_gpu_pod(cluster, namespace, finished):
    job = finished.job
    job.kubectl("delete")
    cluster.apply(document(job.name, finished.spec), namespace)

    job.wait_for("Succeeded")

    phases = ["Preparing", "Merging", "Quantizing", "Verifying", "Succeeded"]
    assert phases_in(job.events()) == phases
    assert job.status()["plan"]["measured"] is True


def test_a_failed_gate_stalls_the_job_with_no_retry_and_withdraws_nothing(
    cluster, submit, finished, tmp_path
):
    kl, output = finished.status["accuracy"]["kl"], finished.spec["output"]["uri"]
    limit = float(f"{kl / 4:.1g}")
    job = submit(
        "strict",
        verification=finished.spec["verification"] | {"maxKl": limit},
        output={"uri": output, "overwrite": True},
        backoffLimit=3,
    )

    message = job.wait_for("Failed", "KlTooHigh")["message"]

    job.kubectl("wait", "--for=condition=Stalled", "--timeout=5s")
    numbers = [float(each) for each in re.findall(r"\d[\d.]*e-\d+|\d+\.\d+", message)]
    assert pytest.approx(kl, rel=0.05) in numbers, message
    assert pytest.approx(limit) in numbers, message
    assert job.events() == ["Preparing", "Merging", "Quantizing", "Verifying", "KlTooHigh"]
    assert (job.stage("verify")["attempts"], job.children("pods", "verify")) == (1, [])
    status = job.status()
    assert status["plan"]["measured"] is True
    assert status["accuracy"] == finished.status["accuracy"]
    assert status["outputs"].keys() == {"calibration", "report"}
    assert report_at(cluster, output, tmp_path)["passed"] is False
    kept = cluster.s3.list(f"{output}/model")
    assert "config.json" in kept
    assert any(name.endswith(".safetensors") for name in kept)


def test_a_verification_that_spans_hosts_gets_its_own_ray_cluster_and_frees_it(
    cluster, submit, bucket, finished
):
    """The job stops before an engine loads. The nodes' GPUs are not real, and on CPUs the ranks
    of vLLM need a /dev/shm in common."""
    statistics = finished.status["outputs"]["calibration"]
    job = submit(
        "spanning",
        engine={},
        calibration={"from": statistics},
        quantization={"scheme": "int8-dynamic"},
        parallelism={"dataParallel": 3, "tensorParallel": 2, "gpusPerNode": 1},
        output={"uri": f"{bucket}/out/spanning"},
    )
    job.wait_for("Verifying")
    assert job.events()[:2] == ["Preparing", "Quantizing"]
    assert job.status()["outputs"]["calibration"] == statistics

    driver = job.running_pod("driver")
    (ray,) = job.children("rayclusters")
    assert f"{ray['metadata']['name']}-head-svc:6379" in driver["spec"]["containers"][0]["args"]
    assert [gpus_of(pod) for pod in (driver, *job.gpu_pods("verify"))] == [0, 1, 1]
    assert (job.status()["gpus"], len(job.children("networkpolicies"))) == (2, 1)

    job.edit(suspend=True)
    job.wait_until_gpus_are_free("verify")
    job.wait_for("Suspended")
    assert job.children("rayclusters") == []
    assert "config.json" not in cluster.s3.list(f"{bucket}/out/spanning/model")


@pytest.mark.slow
def test_another_scheme_is_written_from_the_stored_statistics(
    cluster, submit, bucket, finished, tmp_path
):
    statistics = finished.status["outputs"]["calibration"]
    job = submit(
        "int8",
        calibration={"from": statistics},
        quantization={"scheme": "int8-dynamic"},
        verification={"enabled": False},
        output={"uri": f"{bucket}/out/int8"},
    )

    job.wait_for("Succeeded")

    outputs = job.status()["outputs"]
    assert (job.events(), outputs["calibration"]) == (
        ["Preparing", "Quantizing", "Succeeded"],
        statistics,
    )
    decoded = decode(cluster.s3.download(outputs["model"], tmp_path))
    assert "model.layers.1.mlp.down_proj" in decoded.quantize_input
