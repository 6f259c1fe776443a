"""The files in calibration/ and their keys. They are AngelSlim's, so that its tools read ours."""

import re

ACTIVATIONS = "activation_stats.json"
EXPERTS = "moe_expert_stats.json"
DRAFT_ACTIVATIONS = "mtp_activation_stats.json"
DRAFT_EXPERTS = "mtp_moe_expert_stats.json"
MULTIPLIERS = "kv_scale_multipliers.json"
TUNED_SCALES = "kv_cache_tuned_scales.json"
MULTIPLIERS_PER_HEAD = "kv_scale_multipliers_per_head.json"
TUNED_SCALES_PER_HEAD = "kv_cache_tuned_scales_per_head.json"
STATISTICS = "statistics.safetensors"
MANIFEST = "manifest.json"

RANGES = (ACTIVATIONS, EXPERTS, DRAFT_ACTIVATIONS, DRAFT_EXPERTS)
ALL = (
    MANIFEST,
    STATISTICS,
    *RANGES,
    MULTIPLIERS,
    TUNED_SCALES,
    MULTIPLIERS_PER_HEAD,
    TUNED_SCALES_PER_HEAD,
)

DRAFT = "mtp/"
"""Starts the names of the draft model's sites, whose keys might repeat the main model's."""

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)(\.\w+)")


def module_key(name: str) -> str:
    """A site's name or key as a checkpoint would spell it."""
    plain = name.removeprefix(DRAFT).replace(".mtp_block.", ".")
    # On newer vLLM, AngelSlim's keys follow the experts into their submodule.
    return plain.replace(".experts.routed_experts.", ".experts.")


def expert_key(layer_key: str, expert: int) -> str:
    """For `L.mlp.experts.down_proj` and 3, this is `L.mlp.experts.3.down_proj`."""
    experts, _, matmul = layer_key.rpartition(".")
    return f"{experts}.{expert}.{matmul}"


def split_expert(key: str) -> tuple[str, int] | None:
    """The reverse of `expert_key`, if this is one expert's."""
    found = _EXPERT.fullmatch(key)
    return (found[1] + found[3], int(found[2])) if found else None


def cache_key(attention: str, side: str) -> str:
    """For `L.self_attn.attn` and `k`, this is `L.self_attn.attn.k_cache`."""
    return f"{attention}.{side}_cache"


def tuned_scale_key(cache: str, head: int | None = None) -> str:
    """For `L.self_attn.attn.k_cache`, this is `L.self_attn.k_cache.scale`."""
    parent, _, side = cache.rsplit(".", 2)
    return f"{parent}.{side}.scale" if head is None else f"{parent}.{side}.head_{head}.scale"
