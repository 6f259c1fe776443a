"""Mixtral, whose experts call their gate, up and down projections w1, w3 and w2."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class Mixtral(Family):
    architecture = "MixtralForCausalLM"
    derives_head_dim = True
    mlp_block = "block_sparse_moe"
    expert_width_keys = ("intermediate_size",)
    smoothing = LLAMA_LAYER.with_readers(
        post_attention_layernorm=r"\w+\.(gate|experts\.\d+\.(w1|w3|gate_proj|up_proj))"
    )._replace(
        others=rf"{LLAMA_LAYER.others}|.*\.w2",
        up_projections={**LLAMA_LAYER.up_projections, "w2": "w3"},
    )
    in_memory_renames = {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".up_proj.": ".w3.",
        ".down_proj.": ".w2.",
    }
