"""Hunyuan 3, whose router and shared experts have other names in transformers than on disk."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class Hy3(Family):
    architecture = "HYV3ForCausalLM"
    router_module = "router.gate"
    expert_width_keys = ("expert_hidden_dim", "moe_intermediate_size")
    shared_experts = {"shared_mlp": "num_shared_experts"}
    names_draft_head = False
    smoothing = LLAMA_LAYER
    in_memory_renames = {
        ".mlp.gate.weight": ".mlp.router.gate.weight",
        ".mlp.e_score_correction_bias": ".mlp.expert_bias",
        ".mlp.shared_experts.": ".mlp.shared_mlp.",
    }
