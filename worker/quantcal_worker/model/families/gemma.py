"""Gemma 3 and Gemma 4, which have a norm after each block as well as before it."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Final

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER
from quantcal_worker.model.stacks import TRANSFORMERS_STACKS
from quantcal_worker.storage.safetensors import StoredTensor

_SHORTENED_TOWER: Final = re.compile(r"^(model\.)?vision_tower\.(?!vision_model\.)")
"""transformers 5 saves the tower without this level."""
_GEMMA_LAYER: Final = LLAMA_LAYER._replace(
    norm_readers={
        "input_layernorm": r"self_attn\.[qkv]_proj",
        "pre_feedforward_layernorm": r"mlp\.(gate|up)_proj",
    }
)


class _Gemma(Family):
    def residual_factor(self, settings: Mapping[str, Any]) -> None:
        return None


class Gemma3Text(_Gemma):
    architecture = "Gemma3ForCausalLM"
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    smoothing = _GEMMA_LAYER._replace(norm_offset=1)


class Gemma3(Gemma3Text):
    architecture = "Gemma3ForConditionalGeneration"
    keeps_images_whole = True

    def needs_unstacking(self, names: Collection[str]) -> bool:
        return any(map(_SHORTENED_TOWER.match, names))

    def unstack(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Gives the tower its published names, which are the only ones that vLLM loads."""
        return {_SHORTENED_TOWER.sub(r"\g<0>vision_model.", n): t for n, t in tensors.items()}


class Gemma4Text(_Gemma):
    # Global layers have heads of their own, and those that share a cache may have wider MLPs.
    unusual_shapes = r"(self_attn|mlp)\..*"
    # With `attention_k_eq_v`, a global layer makes its values with k_proj.
    absent_projections = ("v_proj",)
    fused_modules = {**Family.fused_modules, ("q_proj", "k_proj"): "qkv_proj"}
    published_stacks = TRANSFORMERS_STACKS
    transformers_needs_stacks = True
    # The experts run beside the MLP. Their router reads the residual stream itself.
    smoothing = _GEMMA_LAYER.with_readers(
        pre_feedforward_layernorm_2=r"experts\.\d+\.(gate|up)_proj"
    )._replace(others=rf"{_GEMMA_LAYER.others}|router\.proj|per_layer_(input_gate|projection)")


class Gemma4(Gemma4Text):
    architecture = "Gemma4ForConditionalGeneration"
    keeps_images_whole = True
