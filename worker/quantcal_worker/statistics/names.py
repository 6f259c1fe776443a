"""The files in calibration/ and their keys. They are AngelSlim's, so that its tools read ours."""

ACTIVATIONS = "activation_stats.json"
MULTIPLIERS = "kv_scale_multipliers.json"
TUNED_SCALES = "kv_cache_tuned_scales.json"
MULTIPLIERS_PER_HEAD = "kv_scale_multipliers_per_head.json"
TUNED_SCALES_PER_HEAD = "kv_cache_tuned_scales_per_head.json"
STATISTICS = "statistics.safetensors"
MANIFEST = "manifest.json"

ALL = (
    MANIFEST,
    STATISTICS,
    ACTIVATIONS,
    MULTIPLIERS,
    TUNED_SCALES,
    MULTIPLIERS_PER_HEAD,
    TUNED_SCALES_PER_HEAD,
)


def cache_key(attention: str, side: str) -> str:
    """For `L.self_attn.attn` and `k`, this is `L.self_attn.attn.k_cache`."""
    return f"{attention}.{side}_cache"


def tuned_scale_key(cache: str, head: int | None = None) -> str:
    """For `L.self_attn.attn.k_cache`, this is `L.self_attn.k_cache.scale`."""
    parent, _, side = cache.rsplit(".", 2)
    return f"{parent}.{side}.scale" if head is None else f"{parent}.{side}.head_{head}.scale"
