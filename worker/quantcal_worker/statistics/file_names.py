"""Names the files in calibration/. The JSON files keep AngelSlim's names, for its tools."""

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
