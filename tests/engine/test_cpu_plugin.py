"""Runs in real vLLM what the CPU plugin does for attention and caches, against transformers."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close
from vllm import LLM, SamplingParams

from quantcal_worker.engine.cpu_cache import cpu_cache
from tests.support.models import configure
from tests.support.modern import write_modern_model
from tests.support.rows import token_rows
from tests.support.serving import WITH_DRAFT

NEW_TOKENS = 2


def _greedy(tokens=NEW_TOKENS):
    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=3
    )


@contextmanager
def _engine(folder, lengths, **arguments):
    settings = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "max_model_len": max(lengths) + NEW_TOKENS,
        "max_num_batched_tokens": 48,
    }
    llm = LLM(str(folder), **settings | cpu_cache(sum(lengths) + 16, len(lengths)) | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _check(result, model, tolerance=1e-4, **images):
    """Compares the likeliest tokens' log-probabilities at each generated position."""
    generated = result.outputs[0]
    ids = torch.tensor([[*result.prompt_token_ids, *generated.token_ids[:-1]]])
    types = {name: (ids == model.config.image_token_id).int() for name in images if "type" in name}
    with torch.no_grad():
        logits = model(ids, **images | types, use_cache=False).logits[
            0, -len(generated.token_ids) :
        ]
    for expected, seen in zip(logits.log_softmax(-1), generated.logprobs, strict=True):
        values = torch.tensor([each.logprob for each in seen.values()])
        assert_close(values, expected[list(seen)], atol=tolerance, rtol=0)


def _reference(folder, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _check_text(folder, lengths):
    with _engine(folder, lengths) as llm:
        prompts = [{"prompt_token_ids": ids} for ids in token_rows(lengths)]
        results = llm.generate(prompts, _greedy(), use_tqdm=False)
    model = _reference(folder)
    for result in results:
        _check(result, model)


def _check_image(folder, text, tolerance, **arguments):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype="uint8"))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = dict(processor(text=[text], images=[image], return_tensors="pt"))
    ids = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    arguments["limit_mm_per_prompt"] = {"image": 1, "video": 0, "audio": 0}
    with _engine(folder, [len(ids)], skip_tokenizer_init=False, **arguments) as llm:
        prompt = {"prompt": text, "multi_modal_data": {"image": image}}
        [result] = llm.generate(prompt, _greedy(), use_tqdm=False)
    assert result.prompt_token_ids == ids
    model = _reference(folder, transformers.AutoModelForImageTextToText)
    _check(result, model, tolerance, **inputs)


def test_attention_sinks_take_their_share_in_local_and_global_layers(tmp_path):
    _check_text(write_modern_model(tmp_path, "gpt_oss"), [70, 1])


def test_a_soft_cap_bounds_the_scores(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 2}
    config = transformers.Gemma2Config(
        **sizes, vocab_size=512, initializer_range=0.3, attn_logit_softcapping=0.5
    )
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    _check_text(tmp_path, [20])


def test_sparse_attention_reads_the_tokens_that_the_indexer_scores_highest(tmp_path, monkeypatch):
    folder = write_modern_model(tmp_path, "deepseek_v32")
    configure(folder, index_topk=8)
    modeling = transformers.models.deepseek_v32.modeling_deepseek_v32
    score, matmul = modeling.DeepseekV32Indexer.forward, torch.matmul

    def in_fp8(rows):
        scales = 2 ** (rows.abs().amax(-1, keepdim=True) / 448).log2().ceil()
        return (rows / scales).to(torch.float8_e4m3fn).float() * scales

    def score_in_fp8(*args, **kwargs):
        """Rounds the operands of the first product, as DeepSeek does and transformers does not."""

        def first_product(queries, keys):
            monkeypatch.setattr(torch, "matmul", matmul)
            return in_fp8(queries) @ in_fp8(keys.mT).mT

        monkeypatch.setattr(torch, "matmul", first_product)
        return score(*args, **kwargs)

    monkeypatch.setattr(modeling.DeepseekV32Indexer, "forward", score_in_fp8)
    _check_text(folder, [40, 1, 9])


def test_gemmas_image_tokens_see_each_other_even_across_the_end_of_a_step(tmp_path):
    folder = write_modern_model(tmp_path, "gemma4")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["use_bidirectional_attention"] = "vision"
    config["vision_config"]["default_output_length"] = 70  # As in the processor.
    configure(folder, **config)
    _check_image(folder, "x" * 60 + "<|image|>?", 1e-4, max_num_batched_tokens=90)


def test_qwens_tower_runs_in_bfloat16(tmp_path):
    text = "x<|vision_start|><|image_pad|><|vision_end|>?"
    _check_image(write_modern_model(tmp_path, "qwen3_vl"), text, 0.15, dtype="bfloat16")


def test_nemotrons_draft_runs_in_float32_though_it_was_saved_in_bfloat16(tmp_path):
    # The first step leaves one token of the prompt, which Mamba takes for a decode.
    folder, [ids] = write_modern_model(tmp_path, "nemotron_h_latent"), token_rows([49])
    with _engine(folder, [49], **WITH_DRAFT) as llm:
        [result] = llm.generate({"prompt_token_ids": ids}, _greedy(1), use_tqdm=False)
    _check(result, _reference(folder))


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_hybrids_cache_holds_a_whole_batch_in_every_group_of_layers(tmp_path, kv_cache_dtype):
    folder, lengths = write_modern_model(tmp_path, "qwen3_next"), [129, 33, 1, 1, 2, 65]
    # As in the published models, three recurrent layers make three groups beside attention's.
    configure(
        folder, num_hidden_layers=4, layer_types=["linear_attention"] * 3 + ["full_attention"]
    )
    arguments = {"max_num_batched_tokens": sum(lengths), "kv_cache_dtype": kv_cache_dtype}
    with _engine(folder, lengths, load_format="dummy", **arguments) as llm:
        for number, ids in enumerate(token_rows(lengths)):
            llm.llm_engine.add_request(str(number), {"prompt_token_ids": ids}, _greedy(1))
        assert [each.finished for each in llm.llm_engine.step()] == [True] * len(lengths)
