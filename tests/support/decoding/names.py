"""What loaders make of the names of modules and tensors."""

import re

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)")
# Engines build these without the quantization config, whatever it says.
PLAIN = re.compile(r".*(embed_tokens|eh_proj|shared_head\.head)")
ROUTER = re.compile(r".*\.gate")
QUANTIZATION_TENSOR = re.compile(
    r".*(_scale|_scale_2|\.scale|_scale_inv|_offset|_zero_point|_packed|_shape|quant_bias)"
)


def fused_name(module):
    parent, _, leaf = module.rpartition(".")
    return next((f"{parent}.{name}" for name, each in FUSED.items() if leaf in each), module)


def on_expert_zero(module):
    return EXPERT.sub(r"\1.0.\2", module)


def experts_or_itself(module):
    return EXPERT.sub(r"\1", module)
