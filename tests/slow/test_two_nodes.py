"""Runs verification on Ray nodes."""

import torch
from safetensors.torch import load_file

from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from tests.engine.comparing import assert_same_figures
from tests.support.jobs import load_spec, report_in, run_here, run_on_ray, write_job
from tests.support.rows import write_token_rows


def test_a_checkpoint_is_verified_across_two_ray_nodes(tmp_path, output, model, rows, monkeypatch):
    monkeypatch.setenv("QUANTCAL_CACHE_DIR", str(tmp_path / "cache"))
    held_out = write_token_rows(tmp_path / "held-out.jsonl", [150, 90], seed=5)

    def job(size):
        return write_job(
            tmp_path / f"tp-{size}",
            model("qwen3"),
            rows,
            calibration={"from": str(output("qwen3", "per-head") / "calibration")},
            parallelism={"gpusPerNode": 1},
            quantization={"scheme": "fp8-static", "kvCache": {}},
            verification={"dataset": {"uri": str(held_out)}, "tensorParallel": size},
        )

    split = report_in(run_on_ray(job(2), *["--num-cpus=1 --num-gpus=1"] * 2))
    assert not list(tmp_path.glob("cache/checkpoints/*"))
    assert (split["passed"], split["method"]["tensorParallel"]) == (True, 2)
    assert_same_figures(split, report_in(run_here(job(1))))


def test_a_checkpoint_that_arrives_damaged_on_ray_is_written_again(tmp_path, output, model, rows):
    path = write_job(
        tmp_path,
        model("qwen3"),
        rows,
        calibration={"from": str(output("qwen3", "per-head") / "calibration")},
        quantization={"scheme": "fp8-static"},
        verification={},
    )
    spec = load_spec(path)
    prepare(spec)
    quantize(spec)
    (shard,) = tmp_path.glob("out/model/*.safetensors")
    sound = shard.read_bytes()
    # The audit would see a changed scale by itself. Only the hash tells of a changed weight.
    weights = load_file(shard)["model.norm.weight"].view(torch.uint8).numpy().tobytes()
    shard.write_bytes(sound.replace(weights, bytes(len(weights)), 1))

    assert report_in(run_on_ray(path, "--num-cpus=1"))["passed"]
    assert shard.read_bytes() == sound
