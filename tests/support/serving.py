"""Loads a checkpoint in real vLLM and reads back what the engine holds."""

import gc
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from quantcal_worker.engine import environment
from tests.support.models import written_tensors

WITH_DRAFT = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}

# A checkpoint's name for a module, and vLLM's for what holds its scale.
HELD_BY = {
    r"\.experts\.\d+\.(gate_proj|up_proj|w1|w3)\.": ".experts.routed_experts.w13_",
    r"\.experts\.\d+\.(down_proj|w2)\.": ".experts.routed_experts.w2_",
    r"\.[qkv]_proj\.": ".qkv_proj.",
    r"\.(gate|up)_proj\.": ".gate_up_proj.",
    r"\.(q_a_proj|kv_a_proj_with_mqa)\.": ".fused_qkv_a_proj.",
}


@contextmanager
def serve(folder, device, **arguments):
    environment.configure(device)
    from vllm import LLM

    defaults = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": 2**26,
        "gpu_memory_utilization": 0.05,
        "model_loader_extra_config": {"enable_weights_track": True},
    }
    llm = LLM(str(folder), **defaults | arguments)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()


def loaded_scales(llm):
    """Each input and KV scale in the engine, the draft's included."""
    models, scales = engine_models(llm).values(), {}
    for name, module in (item for model in models for item in model.named_modules()):
        name = name.replace(".mtp_block", "")
        for attribute in ("input_scale", "w13_input_scale", "w2_input_scale"):
            if getattr(module, attribute, None) is not None:
                scales[f"{name}.{attribute}"] = getattr(module, attribute)
        if name.endswith(".attn"):
            scales[f"{name.removesuffix('attn')}k_scale"] = module._k_scale
            scales[f"{name.removesuffix('attn')}v_scale"] = module._v_scale
    return {name: scale.flatten().tolist() for name, scale in scales.items()}


def written_scales(folder):
    """Under vLLM's names. It keeps the largest of a layer's experts' scales, and of no others."""
    scales, tensors = {}, written_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith("_cache.scale"):  # AngelSlim's are exact, and vLLM rounds them.
            name, tensor = name.replace("_cache.scale", "_scale"), tensor.bfloat16()
        if name.endswith((".input_scale", ".k_scale", ".v_scale")):
            # In a layer that shares a cache, q_proj has nothing to be fused with.
            if name.replace(".q_proj.", ".k_proj.") in tensors or ".q_proj." not in name:
                for pattern, holder in HELD_BY.items():
                    name = re.sub(pattern, holder, name)
            written = tensor.flatten().tolist()
            assert ".experts." in name or scales.get(name, written) == written
            scales[name] = max(scales.get(name, written), written)
    return scales


def next_token_logprobs(llm, samples):
    """[samples, vocabulary]. The engine needs `max_logprobs=-1`."""
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=1, logprobs=-1, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in samples], settings, use_tqdm=False)
    tables = [output.outputs[0].logprobs[0] for output in outputs]
    return torch.tensor([[table[token].logprob for token in sorted(table)] for table in tables])


def divergences(llm, source, samples):
    """For each sample, the KL divergence of the engine's next token from the float32 source's."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([ids])).logits[0, -1] for ids in samples])
    exact = logits.log_softmax(-1)
    return (exact.exp() * (exact - next_token_logprobs(llm, samples))).sum(-1)


def engine_models(llm):
    worker = llm.collective_rpc(lambda worker: worker)[0]
    draft = {"draft": worker.get_draft_model()} if worker.speculative_config else {}
    return {"model": worker.get_model()} | draft


def weight_types(llm):
    """For each linear module and each layer's routed experts, what its weights are held in."""
    modules = (item for model in engine_models(llm).values() for item in model.named_modules())
    return {
        name.replace(".mtp_block", ""): max(module.parameters(), key=torch.numel).dtype
        for name, module in modules
        if name.endswith(("_proj", ".routed_experts")) and list(module.parameters())
    }


def predictions(llm, samples):
    """For the model and for its draft, log-probabilities as [positions, vocabulary]."""
    from vllm import SamplingParams

    models, rows = engine_models(llm), defaultdict(list)
    one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    for ids in samples:
        with ExitStack() as stack:
            states = {name: stack.enter_context(_outputs(model)) for name, model in models.items()}
            llm.generate({"prompt_token_ids": ids}, one_token, use_tqdm=False)
        for name, model in models.items():
            # The draft's last input is the sampled token, which may differ between checkpoints.
            with torch.inference_mode():
                logits = model.compute_logits(states[name][0][: len(ids) - 1])
            rows[name].append(logits.float().log_softmax(-1).cpu())
    return {name: torch.cat(found) for name, found in rows.items()}


@contextmanager
def _outputs(model):
    forward, outputs = model.forward, []

    def record(*args, **kwargs):
        result = forward(*args, **kwargs)
        outputs.append((result[0] if isinstance(result, tuple) else result).clone())
        return result

    with mock.patch.object(model, "forward", record):
        yield outputs


def mean_divergences(exact, served):
    """Between two `predictions`."""
    return {
        name: float((rows.exp() * (rows - served[name])).sum(-1).mean())
        for name, rows in exact.items()
    }
