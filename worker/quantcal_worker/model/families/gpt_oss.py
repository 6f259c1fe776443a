"""gpt-oss, whose experts have biases, and interleave the rows of their gate and up projections.

The experts are never quantized again. They are published in MXFP4 already, and vLLM's FP8 experts
would drop the biases of a 16-bit copy.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Final

from quantcal_worker.model.families.base import Family
from quantcal_worker.model.families.llama import LLAMA_LAYER
from quantcal_worker.storage.safetensors import StoredTensor

_MXFP4_STACK: Final = re.compile(r"(.+\.experts)\.(gate_up|down)_proj_(blocks|scales|bias)")
_MATMULS: Final = {"gate_up": "w13", "down": "w2"}
_PARTS: Final = {"blocks": "weight_packed", "scales": "weight_scale", "bias": "bias"}


class GptOss(Family):
    architecture = "GptOssForCausalLM"
    router_module = "router"
    split_keys = ("num_key_value_heads",)  # vLLM never replicates them here.
    keeps_experts = True
    smoothing = LLAMA_LAYER._replace(
        norm_readers={"input_layernorm": r"self_attn\.[qkv]_proj"},
        others=r"self_attn\.o_proj|mlp\..*",
    )

    def unstack(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """In compressed-tensors, vLLM takes MXFP4 experts only one by one, under its own names."""
        if not any(name.endswith("_proj_blocks") for name in tensors):
            return dict(tensors)
        split = {}
        for name, tensor in tensors.items():
            if not (stack := _MXFP4_STACK.fullmatch(name)):
                split[name] = tensor
                continue
            block, leaf = stack[1], f"{_MATMULS[stack[2]]}_{_PARTS[stack[3]]}"
            experts, rows, *columns = tensor.shape
            shape, size = (rows, prod(columns)) if columns else (rows,), tensor.size // experts
            for expert in range(experts):
                start = tensor.start + expert * size
                piece = replace(tensor, shape=shape, start=start, end=start + size)
                split[f"{block}.{expert}.{leaf}"] = piece
        return split
