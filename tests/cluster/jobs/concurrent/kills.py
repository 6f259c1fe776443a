"""Runs a job in which each part is killed once and storage stops, and the same job left alone."""

import json
import sys
import time
from types import SimpleNamespace

from tests.cluster.jobs.inputs import FP8, FP8_WITHOUT_KV, LENGTHS, ON_CPU, Gate, pods_with
from tests.cluster.product import Job, document, explained, operator_pods


def run_with_kills(cluster, spec_in, inputs, site, folder, *, stub):
    """Returns the job's last status, its progress in the outage, and the files of both runs."""
    variables = {"TEST_STUB": "1"} if stub else {}
    # The longest units run first. With rows of one length, that is the order of the gate too.
    rows = {"samples": 160, "maxLength": min(LENGTHS)} if stub else {"samples": len(LENGTHS)}
    with cluster.private_s3() as s3, cluster.namespace() as namespace:
        bucket, gate = s3.make_bucket(), Gate(site, namespace)
        s3.upload(inputs, bucket)
        spec = spec_in(namespace)(
            "killed",
            model={"uri": f"{bucket}/tiny"},
            dataset={"uri": f"{bucket}/rows.jsonl"} | rows,
            engine=ON_CPU,
            parallelism={"dataParallel": 2},
            calibration={} if stub else {"kvCache": {"search": {}}},
            quantization=(FP8_WITHOUT_KV if stub else FP8) | {"parallelism": 2},
            output={"uri": f"{bucket}/killed"},
            storage={"secretName": "s3", "endpoint": s3.endpoint},
            pods=pods_with(**variables, **gate.variables),
            backoffLimit=1,
        )
        with explained(cluster, namespace):
            killer = _Killer(Job(cluster, namespace, "killed", spec), s3, gate, spec)
            # The slow run's outage outlasts the retries of a client with the default settings.
            progress = killer.disturb_the_first_attempt(outage_seconds=0 if stub else 30)
            killer.end_one_attempt_of_each_kind()

        alone = spec | {"parallelism": {}, "output": {"uri": f"{bucket}/alone"}}
        (folder / "job.json").write_text(json.dumps(document("killed", alone)))
        env = s3.credentials | ({"PYTHONPATH": str(site), "TEST_STUB": "1"} if stub else {})
        cluster.run([sys.executable, "-m", "quantcal_worker", "run", folder / "job.json"], env=env)
        return SimpleNamespace(
            status=killer.job.status(),
            progress=progress,
            files=_results(s3.download(f"{bucket}/killed", folder / "killed")),
            expected_files=_results(s3.download(f"{bucket}/alone", folder / "alone")),
        )


def _results(output):
    """The report is left out, because it tells how long the run took."""
    files = [*(output / "calibration").iterdir(), *(output / "model").iterdir()]
    return {str(file.relative_to(output)): file.read_bytes() for file in files}


class _Killer:
    def __init__(self, job, s3, gate, spec):
        self.job, self.cluster, self.s3, self.gate = job, job.cluster, s3, gate
        self.work = f"{spec['output']['uri']}/work"

    def disturb_the_first_attempt(self, outage_seconds):
        """Kills both Ray workers and the operator. Returns the progress while storage is down."""
        job = self.job
        job.running_pod("driver")
        self._await_more_units("calibration to begin")
        first, second = job.gpu_pods()
        self._kill(first)
        self._await_more_units("the other rank to go on")
        with self.s3.stopped():
            self.gate.allow_units(self.gate.allowed + 4)
            self._kill(*operator_pods(self.cluster))
            self.cluster.wait_until(self._operator_is_ready, "another operator")
            time.sleep(outage_seconds)
            progress = self.cluster.wait_until(self._progress, "the status to show progress")
        self._await_more_units("the rank to ride out the outage")
        self._kill(second)
        self._await_more_units("a replacement to take units")
        assert job.stage("calibrate")["attempts"] == 1, job.stage("calibrate")
        return progress

    def end_one_attempt_of_each_kind(self):
        """Kills the driver, Ray's head, the merge pod and a quantize pod."""
        job, gate = self.job, self.gate
        self._kill(job.running_pod("driver"))
        job.wait_for("Provisioning", "Retrying")
        job.wait_until_gpus_are_free()

        for stage in ("calibrate", "merge", "quantize"):
            gate.hold(stage)
        job.running_pod("driver")
        self._kill(job.running_pod("head"))
        self.cluster.wait_until(lambda: job.stage("calibrate")["attempts"] == 3, "a new attempt")
        gate.allow_units(job.status()["plan"]["units"])
        gate.release("calibrate")

        self.cluster.wait_until(lambda: job.stage("merge"), "calibration to end", timeout=600)
        for stage in ("merge", "quantize"):
            self._kill(job.running_pod(stage))
            gate.release(stage)
        job.wait_for("Succeeded")

    def _kill(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self.cluster.kubectl("delete", "pod", name, f"--namespace={namespace}", "--grace-period=1")

    def _await_more_units(self, why):
        # A killed rank may hold two units, so the gate allows more than are awaited.
        enough = max(self._stored_units() + 4, self.gate.allowed + 1)
        self.gate.allow_units(enough + 3)
        self.cluster.wait_until(
            lambda: self._stored_units() >= enough, why, timeout=400, interval=3
        )

    def _stored_units(self):
        return sum("/partials/" in key for key in self.s3.list(self.work))

    def _progress(self):
        progress = self.job.status().get("progress", {})
        return progress if progress.get("tokensPerSecond") else None

    def _operator_is_ready(self):
        statuses = (
            pod["status"].get("containerStatuses", []) for pod in operator_pods(self.cluster)
        )
        return any(container["ready"] for containers in statuses for container in containers)
