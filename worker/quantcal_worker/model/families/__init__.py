"""What is particular to each model family, one file a family. `base` has their interface."""

from typing import Final

from quantcal_worker.model.families import deepseek, gemma3n, granite, hy3, llama, mixtral, qwen
from quantcal_worker.model.families.base import Family

FAMILIES: Final[dict[str, Family]] = {
    "deepseek_v3": deepseek.DeepseekV3(),
    "gemma3n": gemma3n.Gemma3n(),
    "gemma3n_text": gemma3n.Gemma3nText(),
    "granitemoe": granite.GraniteMoe(),
    "granitemoehybrid": granite.GraniteExperts(),
    "granitemoeshared": granite.GraniteExperts(),
    "hy_v3": hy3.Hy3(),
    "kimi_k2": deepseek.KimiK2(),
    "llama": llama.Llama(),
    "mixtral": mixtral.Mixtral(),
    "qwen2": qwen.Qwen2(),
    "qwen2_moe": qwen.Qwen2Moe(),
    "qwen3": qwen.Qwen3(),
    "qwen3_moe": qwen.Qwen3Moe(),
}


def family_of(model_type: str) -> Family:
    """Returns the generic family for a `model_type` that has none of its own."""
    return FAMILIES.get(model_type, Family())
