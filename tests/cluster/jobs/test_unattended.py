"""Kubernetes frees what a job holds while the operator is scaled to zero.

The job here also keeps its data, its model cache and its results on PersistentVolumeClaims, in a
namespace that assigns user ids. A stub replica takes the place of vLLM.
"""

import json
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.cluster.jobs.inputs import FP8_WITHOUT_KV, LENGTHS, ON_CPU, Gate, pods_with
from tests.cluster.product import (
    HOME_NAMESPACE,
    Job,
    explained,
    operator_metrics,
    operator_stopped,
)
from tests.cluster.testbed.admission import ASSIGNED_USER, ASSIGNS_USERS

ROWS = 4


@pytest.fixture(scope="module")
def run(cluster, spec_in, bucket, inputs, site, tmp_path_factory):
    """A job whose calibration ended while the operator was stopped, and what was seen meanwhile."""
    folder, gate = tmp_path_factory.mktemp("claims"), Gate(site, "unattended")
    with (
        cluster.namespace(ASSIGNS_USERS) as namespace,
        cluster.namespace() as doomed,
        explained(cluster, namespace),
    ):
        cluster.claim("inputs", namespace, inputs)
        cluster.claim("results", namespace, folder / "results")
        cluster.claim("cache", namespace, folder / "cache")
        spec = spec_in(namespace)(
            "unattended",
            model={"uri": f"{bucket}/tiny", "cacheClaim": "cache"},
            dataset={"uri": "pvc://inputs/rows.jsonl", "samples": ROWS},
            engine=ON_CPU,
            quantization=FP8_WITHOUT_KV,
            output={"uri": "pvc://results/run"},
            pods=pods_with(TEST_STUB="1", **gate.variables),
        )
        job = Job(cluster, namespace, "unattended", spec)
        job.wait_for("Provisioning")
        copies = [file.read_bytes() for file in folder.glob("cache/**/model.safetensors")]

        gate.hold("prepare")
        other = spec_in(doomed)("doomed", pods=pods_with(**gate.variables))
        Job(cluster, doomed, "doomed", other).running_pod("prepare")

        job.wait_for("Calibrating", "Running", timeout=300)
        with operator_stopped(cluster):
            cluster.kubectl("delete", "namespace", doomed, "--wait=false")
            unattended = watch_calibration_end(job, gate)
            cluster.wait_until(lambda: not cluster.get("namespace", doomed), "the namespace to go")
            doomed_left = cluster.items("calibrationjobs", doomed) + cluster.items("pods", doomed)
        job.wait_for("Succeeded", timeout=300)
        yield SimpleNamespace(
            job=job,
            copies=copies,
            unattended=unattended,
            doomed_left=doomed_left,
            output=folder / "results/run",
        )


def watch_calibration_end(job, gate):
    def ray_pods():
        return job.children("pods", "head") + job.children("pods", "calibrate")

    before = len(ray_pods())
    gate.allow_units(job.status()["plan"]["units"])
    job.cluster.wait_until(lambda: not ray_pods(), "Ray's pods to go", timeout=400)
    # A RayCluster is deleted in the foreground, and so outlives its pods by a moment.
    job.cluster.wait_until(lambda: not job.children("rayclusters"), "the RayCluster to go")
    gone = time.time()
    (driver,) = job.children("pods", "driver")
    ended = driver["status"]["containerStatuses"][0]["state"]["terminated"]["finishedAt"]
    return SimpleNamespace(
        ray_pods_before=before,
        seconds=gone - datetime.fromisoformat(ended).timestamp(),
        phase=job.status()["phase"],
    )


def test_a_job_runs_on_claims_under_an_assigned_user_id(run):
    run.job.kubectl("wait", "--for=condition=Ready", "--timeout=5s")

    manifest = json.loads((run.output / "calibration/manifest.json").read_text())
    assert manifest["tokens"] == sum(LENGTHS[:ROWS])
    assert (run.output / "model/config.json").stat().st_uid == ASSIGNED_USER


def test_a_cache_is_filled_before_ray_starts(run, inputs):
    assert run.copies == [(inputs / "tiny/model.safetensors").read_bytes()]


def test_ray_s_pods_go_without_the_operator_which_still_learns_the_outcome(run):
    seen = run.unattended
    print(f"Ray's pods went {seen.seconds:.0f} s after the driver's end")

    assert (seen.ray_pods_before, seen.phase) == (2, "Calibrating")
    assert seen.seconds < 180
    phases = ["Preparing", "Provisioning", "Calibrating", "Merging", "Quantizing", "Succeeded"]
    assert run.job.events() == phases
    assert run.job.stage("calibrate")["attempts"] == 1


def test_a_namespace_with_a_running_job_goes_without_the_operator(run):
    assert run.doomed_left == []


def test_the_operator_logs_json_with_no_credential_and_serves_metrics(cluster, run):
    namespace = run.job.namespace
    log = cluster.kubectl("logs", "deployment/quantcal-operator", "-n", HOME_NAMESPACE).stdout

    lines = [json.loads(line) for line in log.splitlines()]
    reasons = [line["reason"] for line in lines if line.get("job") == f"{namespace}/unattended"]
    assert reasons == ["Merging", "Quantizing", "Succeeded"]
    assert cluster.s3.secret_key not in log
    samples = {(s.name, *sorted(s.labels.values())): s.value for s in operator_metrics(cluster)}
    assert samples["quantcal_jobs", "Succeeded", namespace] == 1
    assert samples["quantcal_stage_duration_seconds_sum", "calibrate"] > 0


def test_a_deleted_job_leaves_nothing_behind_without_the_operator(cluster, run):
    with operator_stopped(cluster):
        run.job.kubectl("delete", "--timeout=10s")
        kinds = "jobs,pods,networkpolicies"
        cluster.wait_until(lambda: not run.job.children(kinds), "its children to go", timeout=30)
