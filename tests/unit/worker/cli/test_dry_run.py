"""What a job needs, as `plan` shows it and as `prepare` holds it to the GPUs' memory."""

import json

import pytest

from tests.support.jobs import LENGTHS
from tests.support.rows import write_token_rows

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.fixture
def large(job, model):
    (model / "config.json").write_text(json.dumps(LLAMA_70B))
    (model / "model.safetensors").unlink()
    return lambda device="auto", **parallelism: job(
        engine={"device": device, "dummyWeights": True}, parallelism=parallelism
    )


def test_a_70b_model_on_one_80_gb_card_is_refused_with_the_memory_that_it_needs(
    large, quantcal, tmp_path
):
    result = quantcal("prepare", large(gpuMemory="80Gi"))
    assert result.exit_code == 2
    # Llama 3 70B has 70.55 billion weights, of which 1.05 are the head that may be tied.
    assert "need 129.5 GiB on each GPU at parallelism.tensorParallel 1" in result.stderr
    assert "68.0 GiB of its 80.0 GiB. These sizes can hold it: 2, 4, 8," in result.stderr
    assert not (tmp_path / "out").exists()
    assert quantcal("plan", large(gpuMemory="80Gi", tensorParallel=2)).exit_code == 0


def test_a_run_on_a_cpu_is_held_to_this_machines_memory(large, quantcal):
    result = quantcal("run", large("cpu", dataParallel=200))
    assert result.exit_code == 2
    assert "on a CPU at DP=200 the weights need 51,782." in result.stderr


def test_the_checkpoint_too_must_fit_at_the_size_that_serves_it(job, quantcal):
    """The source has 0.81 MiB of weights, and the checkpoint 0.53."""
    sections = {
        "engine": {"device": "cuda", "gpuMemoryUtilization": 0.5},
        "parallelism": {"tensorParallel": 2, "gpuMemory": "1Mi"},
        "quantization": {"scheme": "fp8-static"},
    }
    assert quantcal("plan", job(**sections, verification={})).exit_code == 0
    result = quantcal("plan", job(**sections, verification={"tensorParallel": 1}))
    assert result.exit_code == 2
    assert "at verification.tensorParallel 1" in result.stderr


def test_plan_shows_gpus_memory_disk_tokens_sizes_and_children(job, quantcal, model):
    path = job(
        engine={"device": "cuda"},
        parallelism={"dataParallel": 3, "tensorParallel": 4, "gpusPerNode": 2},
        quantization={"scheme": "fp8-static", "parallelism": 5},
        verification={"dataset": {"samples": 2}},
    )
    found = json.loads(quantcal("plan", path, "--json").stdout)
    assert (found["gpus"], found["tokens"]) == (12, sum(LENGTHS))
    assert found["verificationTokens"] == sum(LENGTHS[:2])
    stored = (model / "model.safetensors").stat().st_size
    assert found["weightBytesPerDevice"]["source"] == pytest.approx(stored / 4, rel=0.01)
    assert [tuple(child.values()) for child in found["children"]] == [
        ("prepare", "Job", "prepare", 1, 0, 0),
        ("calibrate", "Job", "driver", 1, 0, 0),
        ("calibrate", "RayCluster", "head", 1, 0, 0),
        ("calibrate", "RayCluster", "calibrate", 6, 2, stored),
        ("merge", "Job", "merge", 1, 0, 0),
        ("quantize", "Job", "quantize", 5, 0, 0),
        ("verify", "Job", "driver", 1, 0, 0),
        ("verify", "RayCluster", "head", 1, 0, 0),
        ("verify", "RayCluster", "verify", 2, 2, stored + found["checkpointBytes"]),
    ]
    lines = [" ".join(line.split()) for line in quantcal("plan", path).stdout.splitlines()]
    disk = f"{(model / 'model.safetensors').stat().st_size / 1024:.1f} KiB"
    assert {"GPUs: 12 at once", f"calibrate RayCluster calibrate 6 2 {disk}"} <= set(lines)


def test_plan_names_the_files_that_the_samples_come_from(job, quantcal, tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("test", "train", "unread"):
        write_token_rows(tmp_path / f"data/{name}.jsonl", [8] * 3)

    shown = quantcal("plan", job(dataset={"uri": "data", "samples": 5})).stdout

    assert (
        "5 samples, 40 tokens, 1 unit\nRows:         3 from test.jsonl, 2 from train.jsonl\n"
        in shown
    )


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"parallelism": {"dataParallel": 6}}, "only 5 units of work"),
        ({"verification": {"maxKl": 0.1}}, "maxKl has no effect"),
    ],
)
def test_plan_warns_of_a_setting_that_would_do_nothing(job, quantcal, sections, words):
    result = quantcal("plan", job(**sections))

    assert (result.exit_code, words in result.stderr) == (0, True)
