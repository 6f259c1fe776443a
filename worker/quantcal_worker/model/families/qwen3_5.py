"""Qwen3-Next and Qwen3.5, in which most layers have a gated delta net in place of attention.

Qwen3.5 adds a vision tower, and is published with each layer's experts in two stacks.
"""

from collections.abc import Mapping
from typing import Any

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER
from quantcal_worker.model.stacks import TRANSFORMERS_STACKS


class _GatedDeltaNet(Family):
    unusual_shapes = r"self_attn\.q_proj"  # It also makes the gate of the attention's output.
    split_keys = (
        "linear_num_key_heads",
        "linear_num_value_heads",
        "shared_expert_intermediate_size",
    )
    stores_draft_apart = True
    never_quantized = (*Family.never_quantized, "mtp.fc")
    smoothing = LLAMA_LAYER.with_readers(
        input_layernorm=r"self_attn\.[qkv]_proj|linear_attn\.in_proj_\w+",
        post_attention_layernorm=r"mlp\.((.+\.)?(gate|up)_proj|gate|shared_expert_gate)",
    )._replace(others=r".*\.(o_proj|out_proj|down_proj)", norm_offset=1)

    def layer_types(self, settings: Mapping[str, Any]) -> list[str]:
        """Qwen3-Next's config gives only the interval between the layers with attention."""
        if listed := super().layer_types(settings):
            return listed
        interval = int(settings.get("full_attention_interval") or 4)
        numbers = range(1, int(settings.get("num_hidden_layers") or 0) + 1)
        return ["linear_attention" if n % interval else "full_attention" for n in numbers]

    def draft_count(self, settings: Mapping[str, Any]) -> object:
        """Qwen3-Next's config does not mention the MTP layer that its checkpoints hold."""
        return settings.get(self.draft_count_key, 1)


class Qwen3Next(_GatedDeltaNet):
    architecture = "Qwen3NextForCausalLM"
    in_memory_renames = {}


class Qwen35Text(_GatedDeltaNet):
    draft_count_key = "mtp_num_hidden_layers"
    published_stacks = TRANSFORMERS_STACKS


class Qwen35(Qwen35Text):
    architecture = "Qwen3_5ForConditionalGeneration"


class Qwen35Moe(Qwen35Text):
    architecture = "Qwen3_5MoeForConditionalGeneration"
