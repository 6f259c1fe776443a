"""A job that fails says why, and is retried only where a retry may help."""

import os

import pytest

from tests.cluster.jobs.inputs import IDLE_RAY
from tests.cluster.product import Job, exit_codes, gpus_of, job_chart
from tests.cluster.testbed.admission import sidecar


@pytest.mark.parametrize(
    ("cause", "words", "labels"),
    [
        pytest.param("InvalidModel", "/absent", {}, marks=pytest.mark.slow),
        ("InvalidDataset", "malformed.jsonl", sidecar("first")),
        ("InvalidParallelism", "tensorParallel", sidecar("last")),
    ],
)
def test_bad_input_fails_in_the_worker_s_words_with_no_retry_and_no_gpu_pod(
    cluster, namespace, submit, bucket, cause, words, labels
):
    mistakes = {
        "InvalidModel": {"model": {"uri": f"{bucket}/absent"}},
        "InvalidDataset": {"dataset": {"uri": f"{bucket}/malformed.jsonl"}},
        "InvalidParallelism": {"parallelism": {"tensorParallel": 3}},
    }
    job = submit("bad", backoffLimit=3, pods=IDLE_RAY | {"labels": labels}, **mistakes[cause])

    job.wait_for("Failed", cause)

    assert words in job.status()["failure"]["message"]
    assert job.events() == ["Preparing", cause]
    (only,) = cluster.items("pods", namespace)
    assert gpus_of(only) == 0
    assert exit_codes(only) == {"worker": 2} | ({"sidecar": 143} if labels else {})


def test_helm_fails_with_a_job_killed_for_its_memory_and_more_memory_revives_the_job(
    cluster, namespace, spec_in, tmp_path
):
    def memory(limit):
        return IDLE_RAY | {
            "prepare": {"resources": {"requests": {"memory": limit}, "limits": {"memory": limit}}}
        }

    chart = job_chart(tmp_path, "starved", spec_in(namespace)("starved", pods=memory("20Mi")))
    install = ["install", "starved", chart, f"--namespace={namespace}", "--wait", "--timeout=3m"]
    answer = cluster.helm(*install, check=False)

    assert answer.returncode != 0
    assert "status: Failed" in answer.stderr
    assert "deadline" not in answer.stderr
    job = Job(cluster, namespace, "starved")
    assert "spec.pods.prepare.resources" in job.wait_for("Failed", "OutOfMemory")["message"]

    job.edit(pods=memory("2Gi"))
    job.wait_for("Provisioning")
    assert job.stage("prepare")["attempts"] == 2


def test_refused_credentials_are_named_as_the_cause_and_shown_nowhere(cluster, namespace, submit):
    wrong = {"AWS_ACCESS_KEY_ID": "canary-key-id", "AWS_SECRET_ACCESS_KEY": "canary-secret"}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "wrong"}}
    cluster.apply(secret | {"stringData": cluster.s3.credentials | wrong}, namespace)
    job = submit("denied", storage={"secretName": "wrong", "endpoint": cluster.s3.endpoint})

    job.wait_for("Failed", "StorageDenied")

    assert [exit_codes(pod) for pod in job.children("pods")] == [{"worker": 2}]
    everything = cluster.dump(namespace)
    assert "403" in everything
    assert "canary" not in everything


def test_a_claim_that_only_a_group_may_write_is_denied_until_the_job_names_the_group(
    cluster, namespace, submit, tmp_path
):
    cluster.claim("shared", namespace, tmp_path)
    os.chown(tmp_path, 0, 4321)
    tmp_path.chmod(0o775)
    job = submit("outsider", output={"uri": "pvc://shared/run"})

    message = job.wait_for("Failed", "StorageDenied")["message"]
    assert "securityContext.supplementalGroups" in message
    assert "securityContext.fsGroup" in message

    job.edit(pods={"securityContext": {"runAsUser": 2000, "supplementalGroups": [4321]}})
    job.wait_for("Provisioning")
    assert (tmp_path / "run").stat().st_uid == 2000
