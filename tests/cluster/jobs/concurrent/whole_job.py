"""Runs every stage with real vLLM, under Helm, an assigned user id and a sidecar in each pod."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.cluster.jobs.inputs import FP8, ON_CPU, PODS
from tests.cluster.product import Job, explained, job_chart
from tests.cluster.testbed.admission import sidecar

ROWS = 12

_NODE = "kubernetes.io/hostname"
_OTHER_WRITER = {"labelSelector": {"matchLabels": {"quantcal.dev/role": "quantize"}}}
_APART = {
    "requiredDuringSchedulingIgnoredDuringExecution": [_OTHER_WRITER | {"topologyKey": _NODE}]
}
_ONE_AT_A_TIME = {"nodeSelector": {_NODE: "node1"}, "affinity": {"podAntiAffinity": _APART}}
"""The second quantize pod starts only once the sidecar of the first has been stopped."""


def run_whole_job(cluster, namespace, complete_spec, bucket, folder):
    """Returns the finished job, its outputs, and what was seen while it ran."""
    job = Job(cluster, namespace, "3.tiny")
    spec = complete_spec(
        job.name,
        model={"uri": "pvc://inputs/tiny"},
        dataset={"uri": f"{bucket}/rows.jsonl", "samples": ROWS},
        engine=ON_CPU,
        calibration={"kvCache": {"search": {}}},
        quantization=FP8 | {"parallelism": 2},
        verification={"dataset": {"uri": f"{bucket}/held-out.jsonl", "samples": 4}},
        pods=PODS | {"labels": sidecar("first"), "quantize": _ONE_AT_A_TIME},
    )
    chart = job_chart(folder / "chart", job.name, spec)
    install = ["upgrade", "--install", "tiny", chart, "-n", namespace, "--wait", "--timeout=15m"]

    with ThreadPoolExecutor() as background, explained(cluster, namespace):
        helm = background.submit(cluster.helm, *install, timeout=None)
        cluster.wait_until(lambda: cluster.get("calibrationjob", job.name, namespace), "the job")
        job.wait_for("Calibrating", timeout=400)
        workers, helm_waited = len(job.gpu_pods()), not helm.done()
        cluster.wait_until(lambda: _has_ended(job, "driver"), "calibration to end", timeout=600)
        job.wait_until_gpus_are_free()
        merged_with_gpus = "completionTime" in job.stage("merge")
        helm.result()

    status = job.status()
    uris = {name: status["outputs"][name] for name in ("calibration", "model")}
    return SimpleNamespace(
        job=job,
        spec=spec,
        status=status,
        events=job.events(),
        pods=job.children("pods"),
        workers=workers,
        helm_waited=helm_waited,
        merged_with_gpus=merged_with_gpus,
        output={name: cluster.s3.download(uri, folder / name) for name, uri in uris.items()},
        report=report_at(cluster, spec["output"]["uri"], folder),
    )


def report_at(cluster, output, folder):
    file = cluster.s3.download(f"{output}/report.json", folder / "report.json")
    return json.loads(file.read_text())


def _has_ended(job, role):
    phases = {pod["status"]["phase"] for pod in job.children("pods", role)}
    return bool(phases & {"Succeeded", "Failed"})
