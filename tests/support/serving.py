"""Loads a checkpoint in real vLLM and reads back what the engine holds."""

import gc
from contextlib import contextmanager

import torch
from safetensors.torch import load_file

from quantcal_worker.engine import environment

FUSED_MEMBERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


@contextmanager
def serve(folder, device, **arguments):
    environment.configure(device)
    from vllm import LLM

    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=4,
        kv_cache_memory_bytes=2**26,
        gpu_memory_utilization=0.05,
        model_loader_extra_config={"enable_weights_track": True},
        **arguments,
    )
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        gc.collect()


def written_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def loaded_scales(llm):
    """Each input and KV scale in the engine, under the names that a checkpoint gives it."""
    scales = {}
    for name, module in llm.apply_model(lambda model: model)[0].named_modules():
        parent, _, leaf = name.rpartition(".")
        if getattr(module, "input_scale", None) is not None:
            for member in FUSED_MEMBERS.get(leaf, (leaf,)):
                scales[f"{parent}.{member}.input_scale"] = module.input_scale.flatten().tolist()
        if leaf == "attn":
            scales[f"{parent}.k_scale"] = module._k_scale.flatten().tolist()
            scales[f"{parent}.v_scale"] = module._v_scale.flatten().tolist()
    return scales


def written_scales(folder):
    return {
        name: tensor.flatten().tolist()
        for name, tensor in written_tensors(folder).items()
        if name.endswith((".input_scale", ".k_scale", ".v_scale"))
    }


def next_token_logprobs(llm, samples):
    """[samples, vocabulary]. The engine needs `max_logprobs=-1`."""
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=1, logprobs=-1, detokenize=False)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in samples], settings, use_tqdm=False)
    tables = [output.outputs[0].logprobs[0] for output in outputs]
    return torch.tensor([[table[token].logprob for token in sorted(table)] for table in tables])


def divergence(llm, source, samples):
    """The largest KL divergence of the engine's next token from the float32 source's."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([ids])).logits[0, -1] for ids in samples])
    exact = logits.log_softmax(-1)
    return float((exact.exp() * (exact - next_token_logprobs(llm, samples))).sum(-1).max())
