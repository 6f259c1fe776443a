"""A search in vLLM, on a model in which the sensitive modules are known by construction."""

import pytest

from tests.support import reference, serving
from tests.support.jobs import report_in, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows

LOUD = ("model.layers.0.self_attn", "model.layers.1.mlp")


def quieten_the_others(tensors):
    """Only two blocks add much to the residual stream, so only their errors matter."""
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")) and not name.startswith(LOUD):
            tensors[name] /= 30


def test_it_finds_the_modules_that_matter_and_vllm_serves_the_mix(tmp_path, rows):
    source = write_tiny_model(tmp_path / "source", "qwen3_moe", edit=quieten_the_others)
    quantization = {"scheme": "w4a16", "search": {}}
    job = write_job(
        tmp_path, source, rows, quantization=quantization, verification={"maxKl": 0.0006}
    )

    report = report_in(run_here(job))

    larger = {name for name, scheme in report["checkpoint"]["schemes"].items() if scheme == "w8a16"}
    assert larger == {f"{LOUD[0]}.qkv_proj", f"{LOUD[0]}.o_proj", f"{LOUD[1]}.experts"}
    assert (report["served"], report["kl"] <= 0.0006) == (True, True)
    samples = token_rows([60] * 3, seed=5)
    with serving.serve(tmp_path / "out/model", "cpu", max_logprobs=-1) as llm:
        assert serving.divergences(llm, source, samples).mean() < 0.002
    # transformers gives all experts one scheme. It must fail, and not load wrong weights.
    assert any("transformers cannot load" in note for note in report["notes"])
    with pytest.raises(RuntimeError):
        reference.load(tmp_path / "out/model")
