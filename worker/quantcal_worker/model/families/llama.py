"""Llama, whose layer most other families build on."""

from typing import Final

from quantcal_worker.model.families.base import Family, SmoothingRules

LLAMA_LAYER: Final = SmoothingRules(
    norm_readers={
        "input_layernorm": r"self_attn\.[qkv]_proj",
        "post_attention_layernorm": r"(mlp|block_sparse_moe)\.(.+\.)?(gate|up)_proj",
    },
    # The last two are in MTP layers.
    others=r".*\.(o_proj|down_proj|head)|eh_proj",
    up_projections={"down_proj": "up_proj"},
)


class Llama(Family):
    architecture = "LlamaForCausalLM"
    derives_head_dim = True
    smoothing = LLAMA_LAYER
