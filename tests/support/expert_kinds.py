"""Tiny models with each kind of routed expert, and what transformers' experts take as inputs."""

import re
from collections import defaultdict

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.support.models import configure

WIDTH, EXPERTS = 128, 4
_BASE = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TWO_LAYERS = _BASE | {"num_hidden_layers": 2}
_ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
_LOCAL = _TWO_LAYERS | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
_NEMOTRON = _BASE | _ROUTED | {"hybrid_override_pattern": "*E*E"}
KINDS = {
    "gpt_oss": _LOCAL | {"head_dim": 64},
    "nemotron_h": _NEMOTRON | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 64},
    "llama4_text": _LOCAL
    | {"num_experts_per_tok": 1, "intermediate_size_mlp": WIDTH, "no_rope_layer_interval": 1},
    "gemma4_text": _TWO_LAYERS
    | {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
    | {"moe_intermediate_size": WIDTH, "hidden_size_per_layer_input": 0, "global_head_dim": 32},
    "minimax_m2": _LOCAL | {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "glm4_moe": _TWO_LAYERS | _ROUTED | {"first_k_dense_replace": 0, "num_nextn_predict_layers": 0},
}


def write_model(folder, kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(0, 4)  # These reach the limits at which gpt-oss clamps.
            elif parameter.ndim > 1 and "embed" not in name:
                parameter.normal_(0, WIDTH**-0.5)
    model.bfloat16().save_pretrained(folder)
    return folder


class _MatmulInputs(TorchFunctionMode):
    """Records the left side of each product whose right side is an expert's weight."""

    def __init__(self, model):
        super().__init__()
        self.seen = defaultdict(list)
        self._weights = {}
        for name, stack in model.named_parameters():
            if found := re.search(r"\.(\d+)\..*\bexperts\.(\w+_proj)$", name):
                matmul = "down_proj" if found[2] == "down_proj" else "gate_up_proj"
                for expert, weight in enumerate(stack):
                    self._weights[weight.data_ptr()] = int(found[1]), matmul, expert

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.bmm:
            # Llama 4 gives every token to every expert, as zeros where it was not chosen.
            for rows, weight in zip(*args, strict=True):
                self._record(rows[rows.any(1)], weight)
        elif function.__name__ in ("linear", "matmul"):
            self._record(*args[:2])
        return function(*args, **kwargs or {})

    def _record(self, rows, weight):
        if place := self._weights.get(weight.data_ptr()):
            self.seen[place].append(rows)


def expert_inputs(folder, samples):
    """Returns the rows that each (layer, matmul, expert) took."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad(), _MatmulInputs(model) as inputs:
        for ids in samples:
            model(torch.tensor([ids]))
    return {place: torch.cat(pieces) for place, pieces in inputs.seen.items()}


def pack_as_mxfp4(folder):
    """Gives a gpt-oss random MXFP4 experts, in the tensors that OpenAI publishes."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    configure(folder, quantization_config={"quant_method": "mxfp4"})
    return tensors
