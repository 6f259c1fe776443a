"""Phi-3 and Phi-4, which store their projections fused as vLLM runs them."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class Phi3(Family):
    architecture = "Phi3ForCausalLM"
    derives_head_dim = True
    smoothing = LLAMA_LAYER.with_readers(
        input_layernorm=r"self_attn\.qkv_proj", post_attention_layernorm=r"mlp\.gate_up_proj"
    )._replace(up_projections={"down_proj": "gate_up_proj"})
