import pytest

from benchmarks.workloads import PROMPT_TOKENS, WORKLOADS
from quantcal_worker.collect import torch_kernels
from quantcal_worker.engine import environment
from tests.support import reference, serving
from tests.support.jobs import LENGTHS, SEARCH, artifact, contents, run_command, run_here, write_job
from tests.support.models import token_rows, write_tiny_model, write_token_rows


def test_at_full_size_the_triton_path_gives_the_bytes_of_the_pytorch_path(tmp_path, monkeypatch):
    model, rows, samples = WORKLOADS["llama-3-8b"].write(tmp_path)
    triton, pytorch = (
        write_job(
            tmp_path / name,
            model,
            rows,
            dataset={"samples": len(samples)},
            engine={
                "device": "auto",
                "dummyWeights": True,
                "maxBatchedTokens": 16384,
                "gpuMemoryUtilization": 0.4,
            },
            calibration={"kvCache": {"granularity": "per-head", "search": {}}},
        )
        for name in ("triton", "pytorch")
    )
    run_command("run", triton)
    manifest = artifact(triton.parent / "out", "manifest.json")
    assert (manifest["engine"]["device"], manifest["tokens"]) == ("cuda", 32 * PROMPT_TOKENS)

    environment.configure("cuda")
    monkeypatch.setattr("quantcal_worker.engine.extension.kernels_for", lambda _: torch_kernels)
    assert contents(run_here(pytorch) / "calibration") == contents(
        triton.parent / "out/calibration"
    )


@pytest.mark.parametrize(
    ("family", "granularity", "form", "arguments"),
    [
        ("llama", "per-head", "compressed-tensors", {}),
        ("qwen3", "per-tensor", "fp8", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_the_whole_job_in_bfloat16(tmp_path, family, granularity, form, arguments):
    model = write_tiny_model(tmp_path / "source", family)
    job = write_job(
        tmp_path,
        model,
        write_token_rows(tmp_path / "rows.jsonl", LENGTHS),
        engine={"device": "cuda", "gpuMemoryUtilization": 0.05},
        calibration={"kvCache": {"granularity": granularity, "search": SEARCH}},
        quantization={"scheme": "fp8-static", "format": form, "kvCache": {}},
    )
    output = run_here(job)
    seen = reference.observe(model, token_rows(LENGTHS))
    expected = reference.ranges(seen, granularity == "per-head")
    reference.assert_ranges_agree(artifact(output, "activation_stats.json"), expected, 0.05)
    with serving.serve(output / "model", "cuda", max_logprobs=-1, **arguments) as llm:
        assert serving.loaded_scales(llm) == serving.written_scales(output / "model")
        assert serving.divergence(llm, model, token_rows([30, 45, 60], seed=1)) < 0.02
