"""Qwen2, Qwen3 and Qwen3-VL, dense and with experts. Their layers are Llama's."""

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER
from quantcal_worker.model.stacks import TRANSFORMERS_STACKS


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


class Qwen3Vl(Qwen3):
    architecture = "Qwen3VLForConditionalGeneration"


class Qwen3VlMoe(Qwen3):
    architecture = "Qwen3VLMoeForConditionalGeneration"
    published_stacks = TRANSFORMERS_STACKS
    transformers_needs_stacks = True
