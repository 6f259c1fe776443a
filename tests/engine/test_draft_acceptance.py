"""The share of draft tokens accepted, against vLLM's own count in speculative decoding."""

import pytest
import torch

from quantcal_worker.engine.cpu_cache import cpu_cache
from tests.support import serving
from tests.support.jobs import report_in, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.rows import token_rows

DRAFT = "model.layers.2"


def with_a_useful_draft(tensors):
    """Both mostly follow the last token's embedding, so they often agree."""
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] /= 5
    tensors[f"{DRAFT}.eh_proj.weight"] = torch.eye(128, 256).bfloat16()
    tensors[f"{DRAFT}.enorm.weight"].fill_(1)
    tensors[f"{DRAFT}.final_layernorm.weight"] = tensors["model.norm.weight"].clone()


def counted_by_vllm(folder):
    from vllm import SamplingParams

    draft = {"method": "mtp", "num_speculative_tokens": 1}
    settings = {"speculative_config": draft, "disable_log_stats": False} | cpu_cache(1024, 16)
    with serving.serve(folder, "cpu", model_loader_extra_config={}, **settings) as llm:
        prompts = [{"prompt_token_ids": ids} for ids in token_rows([20] * 128, seed=3)]
        three = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False)
        llm.generate(prompts, three, use_tqdm=False)
        counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    return (
        counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]
    )


def test_it_is_the_share_that_speculative_decoding_accepts(tmp_path, rows):
    source = write_tiny_model(tmp_path / "source", "hy3", edit=with_a_useful_draft)
    job = write_job(tmp_path, source, rows, quantization={"scheme": "w4a16"}, verification={})

    shares = report_in(run_here(job))["draftAcceptance"]

    assert 0.3 < shares["checkpoint"] < 0.9
    assert shares["source"] == pytest.approx(shares["checkpoint"], abs=0.05)
    # The two see other tokens, and 128 prompts leave a standard error of 0.04.
    assert shares["checkpoint"] == pytest.approx(counted_by_vllm(tmp_path / "out/model"), abs=0.1)
