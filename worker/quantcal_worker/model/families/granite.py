"""Granite's MoE models, which are published with each layer's experts in two stacks."""

from collections.abc import Mapping
from typing import Any

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class GraniteExperts(Family):
    published_stacks = {
        ".input_linear.weight": ("gate_proj", "up_proj"),
        ".output_linear.weight": ("down_proj",),
    }


class GraniteMoe(GraniteExperts):
    architecture = "GraniteMoeForCausalLM"
    derives_head_dim = True
    mlp_block = "block_sparse_moe"
    router_module = "router.layer"
    expert_width_keys = ("intermediate_size",)
    smoothing = LLAMA_LAYER

    def residual_factor(self, settings: Mapping[str, Any]) -> float:
        return float(settings.get("residual_multiplier", 1))
