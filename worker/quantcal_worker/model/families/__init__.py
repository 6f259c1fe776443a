"""What is particular to each model family, one file a family. `base` has their interface."""

from typing import Final

from quantcal_worker.model.families import (
    deepseek,
    gemma,
    gemma3n,
    glm4,
    gpt_oss,
    granite,
    hy3,
    llama,
    llama4,
    minimax,
    mixtral,
    nemotron_h,
    phi3,
    qwen,
    qwen3_5,
)
from quantcal_worker.model.families.base import Family

FAMILIES: Final[dict[str, Family]] = {
    "deepseek_v3": deepseek.DeepseekV3(),
    "deepseek_v32": deepseek.DeepseekV32(),
    "gemma3": gemma.Gemma3(),
    "gemma3_text": gemma.Gemma3Text(),
    "gemma3n": gemma3n.Gemma3n(),
    "gemma3n_text": gemma3n.Gemma3nText(),
    "gemma4": gemma.Gemma4(),
    "gemma4_text": gemma.Gemma4Text(),
    "glm4_moe": glm4.Glm4Moe(),
    "gpt_oss": gpt_oss.GptOss(),
    "granitemoe": granite.GraniteMoe(),
    "granitemoehybrid": granite.GraniteExperts(),
    "granitemoeshared": granite.GraniteExperts(),
    "hy_v3": hy3.Hy3(),
    "idefics3": llama.Idefics3(),
    "kimi_k2": deepseek.KimiK2(),
    "llama": llama.Llama(),
    "llama4": llama4.Llama4(),
    "llama4_text": llama4.Llama4Text(),
    "minimax_m2": minimax.MiniMaxM2(),
    "mistral3": llama.Mistral3(),
    "mixtral": mixtral.Mixtral(),
    "nemotron_h": nemotron_h.NemotronH(),
    "phi3": phi3.Phi3(),
    "qwen2": qwen.Qwen2(),
    "qwen2_moe": qwen.Qwen2Moe(),
    "qwen3": qwen.Qwen3(),
    "qwen3_5": qwen3_5.Qwen35(),
    "qwen3_5_moe": qwen3_5.Qwen35Moe(),
    "qwen3_5_moe_text": qwen3_5.Qwen35Text(),
    "qwen3_5_text": qwen3_5.Qwen35Text(),
    "qwen3_moe": qwen.Qwen3Moe(),
    "qwen3_next": qwen3_5.Qwen3Next(),
    "qwen3_vl": qwen.Qwen3Vl(),
    "qwen3_vl_moe": qwen.Qwen3VlMoe(),
    "smolvlm": llama.SmolVlm(),
}


def family_of(model_type: str) -> Family:
    """Returns the generic family for a `model_type` that has none of its own."""
    return FAMILIES.get(model_type, Family())
