"""Llama, whose layer most other families build on, and the vision models that wrap it as it is."""

from typing import Final

from quantcal_worker.model.families.base import Family, SmoothingRules

LLAMA_LAYER: Final = SmoothingRules(
    norm_readers={
        "input_layernorm": r"self_attn\.[qkv]_proj",
        "post_attention_layernorm": (
            r"(mlp|block_sparse_moe)\.((.+\.)?(gate|up)_proj|gate|router\.(gate|layer))"
        ),
    },
    # The last two are in MTP layers.
    others=r".*\.(o_proj|down_proj|head)|eh_proj",
    up_projections={"down_proj": "up_proj"},
)


class Llama(Family):
    architecture = "LlamaForCausalLM"
    derives_head_dim = True
    smoothing = LLAMA_LAYER


class Mistral3(Family):
    architecture = "Mistral3ForConditionalGeneration"
    decoder_types = ("mistral", "ministral3")
    smoothing = LLAMA_LAYER


class Idefics3(Llama):
    """This is the class of the first SmolVLM models."""

    architecture = "Idefics3ForConditionalGeneration"


class SmolVlm(Family):
    smoothing = LLAMA_LAYER
