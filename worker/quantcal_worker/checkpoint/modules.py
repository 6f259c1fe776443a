"""The one place that knows how a checkpoint's module names relate to the engine's."""

import re

_FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}

_IN_A_LAYER = re.compile(r".*\blayers\.\d+\.")


def is_quantizable(module: str) -> bool:
    return bool(_IN_A_LAYER.match(module))


def fused_name(module: str) -> str:
    """The module that the engine runs this one in, which is also its key in the artifacts."""
    parent, _, leaf = module.rpartition(".")
    return f"{parent}.{_FUSED[leaf]}" if leaf in _FUSED else module


def attention_of(module: str) -> str | None:
    """`L.self_attn`, if this is the projection that each attention block has exactly one of."""
    return module.removesuffix(".o_proj") if module.endswith(".self_attn.o_proj") else None


def matches(rule: str, module: str) -> bool:
    """Plain rules match whole parts of a name: `mlp.gate` is not `mlp.gate_proj`."""
    if rule.startswith("re:"):
        return re.match(rule.removeprefix("re:"), module) is not None
    return f".{rule}." in f".{module}."
