"""Llama 4, which stacks its experts transposed, and scales their input by the router's score."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER
from quantcal_worker.model.stacks import TRANSFORMERS_STACKS


class Llama4Text(Family):
    mlp_block = "feed_forward"
    router_module = "router"
    expert_width_keys = ("intermediate_size",)
    unusual_shapes = r"feed_forward\.\w+_proj"  # A dense layer's width is `intermediate_size_mlp`.
    split_keys = ("intermediate_size_mlp",)
    long_context_threshold = 32768  # vLLM then tunes the attention's temperature.
    published_stacks = TRANSFORMERS_STACKS
    smoothing = LLAMA_LAYER.with_readers(
        post_attention_layernorm=r"feed_forward\.((.+\.)?(gate|up)_proj|router)"
    )

    def why_unloadable(self, module: str, weight_strategy: str, format_name: str) -> str | None:
        is_blocked = (weight_strategy, format_name) == ("block", "compressed-tensors")
        if is_blocked and module.endswith(".qkv_proj"):
            return (
                "it reorders the rows of q and k and of their scales, and a block's scale has no "
                "row of its own. Use the fp8 format, or ignore self_attn"
            )
        return None


class Llama4(Llama4Text):
    architecture = "Llama4ForConditionalGeneration"
