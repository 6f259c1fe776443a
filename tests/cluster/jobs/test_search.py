"""A search and a task on the cluster, with real vLLM. The first checkpoint is made to fail."""

import json

import pytest

from tests.cluster.jobs.concurrent.whole_job import report_at
from tests.cluster.jobs.inputs import ON_CPU, PODS
from tests.cluster.product import Job, explained
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.models import write_tiny_model
from tests.support.tasks import questions, write_task


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_search_goes_back_to_quantize_and_ends_ready(cluster, spec_in, bucket, tmp_path):
    write_tokenizer(write_tiny_model(tmp_path / "claim/model", "qwen3"))
    (tmp_path / "claim/model/model.safetensors").chmod(0o644)  # Pods read it as another user.
    write_task(tmp_path / "claim/tasks", "quiz", questions(4))
    with cluster.namespace() as namespace, explained(cluster, namespace):
        cluster.claim("own", namespace, tmp_path / "claim")
        spec = spec_in(namespace)(
            "search",
            model={"uri": "pvc://own/model"},
            dataset={"uri": f"{bucket}/rows.jsonl", "samples": 4},
            engine=ON_CPU,
            # The search does not foresee the FP8 cache's error, which is most of this limit.
            quantization={"scheme": "w4a16", "kvCache": {}, "search": {}},
            verification={
                "dataset": {"uri": f"{bucket}/held-out.jsonl", "samples": 4},
                "maxKl": 0.01,
                "tasks": [{"name": "quiz"}],
                "taskPath": "pvc://own/tasks",
            },
            pods=PODS,
        )
        job = Job(cluster, namespace, "search", spec)
        job.wait_for("Succeeded", timeout=1500)
        status = job.status()

    report = report_at(cluster, spec["output"]["uri"], tmp_path)
    rounds = report["search"]["rounds"]
    assert status["searchRound"] == len(rounds) > 1
    stages = [(each["name"], each["faults"]) for each in status["stages"]]
    assert stages[3:] == [("search", 0), *[("quantize", 0), ("verify", 0)] * len(rounds)]
    assert status["accuracy"]["kl"] == rounds[-1]["kl"] <= 0.01
    assert report["tasks"][0]["questions"] == 4
    model = cluster.s3.download(status["outputs"]["model"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())["quantization_config"]
    assert {group["weights"]["num_bits"] for group in config["config_groups"].values()} == {4, 8}
