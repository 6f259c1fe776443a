"""Finds a tensor whose shape is not what the config gives it. An engine would fail holding GPUs."""

import re
from collections.abc import Mapping

from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import module_key, split_model_layer
from quantcal_worker.storage.safetensors import StoredTensor

Size = tuple[str, int | None]
"""A formula over the config's keys, and its value if the config states them all."""


def wrong_shape(config: ModelConfig, unstacked: Mapping[str, StoredTensor]) -> str | None:
    """Describes the first tensor of a tested family whose shape contradicts the config."""
    expected = _expected(config)
    for name, tensor in unstacked.items():
        module, _, part = name.rpartition(".")
        if in_layer := split_model_layer(module):
            layer, module = in_layer[0], re.sub(r"\.\d+\.", ".N.", in_layer[1])
            is_draft = f"model.layers.{layer}.eh_proj.weight" in unstacked
            if config.layers and layer >= config.layers + len(config.mtp_layers) and not is_draft:
                return f"has {name}, but its config's num_hidden_layers is {config.layers}"
        else:
            module = module_key(module)
        if module not in expected or part not in ("weight", "bias"):
            continue
        sizes = expected[module] if part == "weight" else expected[module][:1]
        if len(sizes) != len(tensor.shape):
            return f"has {name} of shape {list(tensor.shape)}, which should be {len(sizes)}-D"
        for (formula, size), actual in zip(sizes, tensor.shape, strict=True):
            if size and size != actual:
                return (
                    f"has {name} of shape {list(tensor.shape)}, but its config's {formula} is "
                    f"{size}: use the config.json that was saved with these weights"
                )
    return None


def wrong_shape_by_transformers(
    config: ModelConfig, tensors: Mapping[str, StoredTensor]
) -> str | None:
    """Compares the shapes of any other family with those of transformers' model, built empty."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM  # Slow to import.

    if "auto_map" in config.document:
        return None  # The model's own code decides its shapes.
    try:
        with torch.device("meta"):
            settings = AutoConfig.for_model(**config.unquantized().document)
            model = AutoModelForCausalLM.from_config(settings)
    except Exception:  # vLLM runs families and settings that transformers does not.
        return None
    for name, built in model.named_parameters():
        # transformers transposes some stacks of experts as it loads them.
        if name in tensors and built.ndim in (1, 2) and tensors[name].shape != built.shape:
            return (
                f"has {name} of shape {list(tensors[name].shape)}, but its config gives "
                f"{list(built.shape)}: use the config.json that was saved with these weights"
            )
    return None


def _expected(config: ModelConfig) -> dict[str, tuple[Size, ...]]:
    """Returns the shape of each module's weight, by its name in a layer, with N for an expert."""

    def size(*keys: str) -> Size:
        return next(((key, n) for key in keys if (n := config.number(key))), (keys[0], None))

    def times(a: Size, b: Size) -> Size:
        return f"{a[0]} * {b[0]}", a[1] * b[1] if a[1] and b[1] else None

    def plus(a: Size, b: Size) -> Size:
        return f"({a[0]} + {b[0]})", a[1] + b[1] if a[1] and b[1] else None

    family, mlp = config.family, config.family.mlp_block
    hidden, heads, head = size("hidden_size"), size("num_attention_heads"), size("head_dim")
    if not head[1] and family.derives_head_dim:
        head = "hidden_size / num_attention_heads", (hidden[1] or 0) // (heads[1] or 1)
    experts: Size = "number of experts", config.experts
    shapes: dict[str, tuple[Size, ...]] = {
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (size("vocab_size"), hidden)),
        **dict.fromkeys(("model.norm", "input_layernorm", "post_attention_layernorm"), (hidden,)),
        f"{mlp}.{family.router_module}": (experts, hidden),
    }
    expert = size(*family.expert_width_keys)
    widths = {mlp: size("intermediate_size"), f"{mlp}.experts.N": expert}
    for block, count in family.shared_experts.items():
        widths[f"{mlp}.{block}"] = times(expert, size(count))
    for block, width in widths.items():
        shapes |= {f"{block}.{up}": (width, hidden) for up in ("gate_proj", "up_proj", "w1", "w3")}
        shapes[f"{block}.gate_up_proj"] = times(("2", 2), width), hidden
        shapes |= {f"{block}.{down}": (hidden, width) for down in ("down_proj", "w2")}

    attention: dict[str, tuple[Size, ...]]
    if config.has_latent_attention:
        plain, rotary = size("qk_nope_head_dim"), size("qk_rope_head_dim")
        query, latent, value = size("q_lora_rank"), size("kv_lora_rank"), size("v_head_dim")
        attention = {
            "q_proj": (times(heads, plus(plain, rotary)), hidden),
            "q_a_proj": (query, hidden),
            "q_a_layernorm": (query,),
            "q_b_proj": (times(heads, plus(plain, rotary)), query),
            "kv_a_proj_with_mqa": (plus(latent, rotary), hidden),
            "kv_a_layernorm": (latent,),
            "kv_b_proj": (times(heads, plus(plain, value)), latent),
            "o_proj": (hidden, times(heads, value)),
        }
    else:
        keys = times(size("num_key_value_heads"), head)
        attention = {
            "q_proj": (times(heads, head), hidden),
            **dict.fromkeys(("k_proj", "v_proj"), (keys, hidden)),
            "qkv_proj": (plus(times(heads, head), times(("2", 2), keys)), hidden),
            **dict.fromkeys(("q_norm", "k_norm"), (head,)),
            "o_proj": (hidden, times(heads, head)),
        }
    shapes |= {f"self_attn.{module}": shape for module, shape in attention.items()}
    unusual = family.unusual_shapes
    return {n: shape for n, shape in shapes.items() if not (unusual and re.fullmatch(unusual, n))}
