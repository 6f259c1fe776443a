"""DeepSeek-V3, which has latent attention, and Kimi K2, which stores its experts the same way."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class DeepseekV3(Family):
    architecture = "DeepseekV3ForCausalLM"
    shared_experts = {"shared_experts": "n_shared_experts"}
    smoothing = LLAMA_LAYER._replace(
        norm_readers={
            **LLAMA_LAYER.norm_readers,
            "input_layernorm": r"self_attn\.(q_proj|q_a_proj|kv_a_proj_with_mqa)",
        },
        others=rf"{LLAMA_LAYER.others}|self_attn\.(q|kv)_b_proj",
    )
    in_memory_renames = {}


class KimiK2(Family):
    in_memory_renames = {}
