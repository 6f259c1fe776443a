"""GLM-4.5 and its successors, which have Llama's attention and DeepSeek's experts."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class Glm4Moe(Family):
    architecture = "Glm4MoeForCausalLM"
    shared_experts = {"shared_experts": "n_shared_experts"}
    draft_renames_kv_scales = False
    smoothing = LLAMA_LAYER
    in_memory_renames = {}
