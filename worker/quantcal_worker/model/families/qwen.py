"""Qwen2 and Qwen3, dense and with experts. Their layers are Llama's."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    derives_head_dim = True
    smoothing = LLAMA_LAYER


class Qwen2Moe(Family):
    in_memory_renames = {}


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    smoothing = LLAMA_LAYER


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    in_memory_renames = {}
