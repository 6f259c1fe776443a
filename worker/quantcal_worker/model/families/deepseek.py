"""DeepSeek-V3 and V3.2, which have latent attention, and Kimi K2, which stores experts as they do.

V3.2 adds an indexer, which chooses the tokens that each query attends to.
"""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class DeepseekV3(Family):
    architecture = "DeepseekV3ForCausalLM"
    shared_experts = {"shared_experts": "n_shared_experts"}
    smoothing = LLAMA_LAYER.with_readers(
        input_layernorm=(
            r"self_attn\.(q_proj|q_a_proj|kv_a_proj_with_mqa|indexer\.(wk|weights_proj))"
        )
    )._replace(others=rf"{LLAMA_LAYER.others}|self_attn\.((q|kv)_b_proj|indexer\.wq_b)")
    in_memory_renames = {}


class DeepseekV32(DeepseekV3):
    architecture = "DeepseekV32ForCausalLM"


class KimiK2(Family):
    in_memory_renames = {}
