"""Model shapes to time, with random weights and random tokens."""

import json
import random
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

from tests.support.rows import write_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT_TOKENS = 4096
# A fixed cache skips vLLM's profiling, which other work on the GPU would disturb.
_SHARED_GPU = {"gpuMemoryUtilization": 0.05, "args": {"kv_cache_memory_bytes": 2**30}}
SMALL_ENGINE = _SHARED_GPU if DEVICE == "cuda" else {}

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "vocab_size": 128256,
}

# Shows that a benchmark runs, on any machine. Its figures mean nothing.
TINY_LLAMA = LLAMA_3_8B | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}

HY3 = {
    "architectures": ["HYV3ForCausalLM"],
    "model_type": "hy_v3",
    "dtype": "bfloat16",
    "expert_hidden_dim": 1536,
    "first_k_dense_replace": 1,
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 13312,
    "max_position_embeddings": 32768,
    "num_attention_heads": 64,
    "num_experts": 192,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 80,
    "num_key_value_heads": 8,
    "num_shared_experts": 1,
    "qk_norm": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    "route_norm": True,
    "router_scaling_factor": 2.826,
    "vocab_size": 120832,
}

# What each of 16 tensor-parallel ranks holds, as a model of its own.
HY3_SLICE = HY3 | {
    "expert_hidden_dim": 96,
    "intermediate_size": 832,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}

# Three layers in four have a gated delta net in place of attention.
QWEN3_5_397B = {
    "model_type": "qwen3_5_moe_text",
    "head_dim": 256,
    "hidden_size": 4096,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 64,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "moe_intermediate_size": 1024,
    "mtp_num_hidden_layers": 0,
    "num_attention_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 1024,
    "vocab_size": 248320,
}
QWEN3_5_35B = QWEN3_5_397B | {
    "hidden_size": 2048,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "num_attention_heads": 16,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "shared_expert_intermediate_size": 512,
}


def _qwen3_5(text, layers):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    kinds = [*["linear_attention"] * 3, "full_attention"] * (layers // 4)
    text = text | {"num_hidden_layers": layers, "layer_types": kinds, "rope_parameters": rope}
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "dtype": "bfloat16",
        "text_config": text,
    }


@dataclass(frozen=True)
class Workload:
    config: dict
    prompts: int
    tokens: int = PROMPT_TOKENS

    def write(self, folder):
        """Returns the model's folder, the dataset's file and the token ids in it."""
        model, rows = folder / "source", folder / "rows.jsonl"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(self.config))
        text = self.config.get("text_config", self.config)
        vocabulary, generator = range(text["vocab_size"]), random.Random(0)
        samples = [generator.choices(vocabulary, k=self.tokens) for _ in range(self.prompts)]
        return model, write_rows(rows, samples), samples


WORKLOADS = {
    "llama-3-8b": Workload(LLAMA_3_8B, prompts=32),
    "hy3-width": Workload(HY3 | {"num_hidden_layers": 6}, prompts=128),
    "hy3-tp16-slice": Workload(HY3_SLICE, prompts=32),
    "qwen3.5-397b-width": Workload(_qwen3_5(QWEN3_5_397B, layers=4), prompts=128),
    "qwen3.5-35b-width": Workload(_qwen3_5(QWEN3_5_35B, layers=16), prompts=128),
}
TINY = Workload(TINY_LLAMA, prompts=8, tokens=16)


def write_llama(folder, config, layers):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    table = (config["vocab_size"], hidden)
    layer = {
        **{f"self_attn.{name}_proj": (kv if name in "kv" else hidden, hidden) for name in "qkvo"},
        **{f"mlp.{name}_proj": (mlp, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, mlp),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    files = [{"model.embed_tokens": table, "lm_head": table, "model.norm": (hidden,)}]
    files += [{f"model.layers.{n}.{name}": s for name, s in layer.items()} for n in range(layers)]
    folder.mkdir(parents=True)
    places = {}
    for number, shapes in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        tensors = {f"{name}.weight": _lively(name, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    return folder


def _lively(name, shape):
    noise = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    if len(shape) == 1:
        return torch.ones_like(noise).cpu()
    # A narrow model needs larger weights, or its KL is lost in float32's rounding.
    return noise.mul_(1 if "embed" in name else max(0.01, 0.4 / shape[1] ** 0.5)).cpu()


@torch.no_grad()
def enliven(model):
    """vLLM's dummy weights are so small that activations vanish, and with them any routing."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=1 if "embed" in name else 0.01)
        else:
            # A zero-centred norm then doubles its input, which is as lively.
            weight.fill_("norm" in name)
