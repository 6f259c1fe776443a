"""vLLM's `fp8` method. Its KV scales are used only with `--kv-cache-dtype fp8`."""

from collections.abc import Mapping
from typing import Final

import torch

from quantcal_api.schemes import QuantizationScheme
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import experts_of
from quantcal_worker.quantization.formats.base import (
    Document,
    Format,
    Linear,
    Quantized,
    TensorSpec,
)
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan

_FINEST_EXPERT_BLOCK: Final = 32
"""The loader cuts the experts' blocks this fine, so that they can be split over more GPUs."""


class Fp8(Format):
    LOADS_IN_FLOAT32 = False

    def config(self, plan: QuantizationPlan) -> Document:
        (scheme,) = {group.scheme for group in plan.groups}  # The format has room for one.
        settings: Document = {
            "quant_method": "fp8",
            "activation_scheme": "static" if scheme.static_input else "dynamic",
            "ignored_layers": plan.ignore_list,
        }
        if block := scheme.weights.block_structure:
            settings["weight_block_size"] = list(block)
        return {"quantization_config": settings}

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        if "per-head" in plan.kv_cache.values():
            return (
                "cannot hold per-head KV scales: use compressed-tensors, or per-tensor granularity"
            )
        return None

    def engine_arguments(self, plan: QuantizationPlan) -> Document:
        return {"kv_cache_dtype": "fp8"} if plan.kv_cache else {}

    def shard_multiples(self, module: FusedModule) -> tuple[int, int]:
        if module.scheme.weights.block_structure and experts_of(module.name):
            return _FINEST_EXPERT_BLOCK, _FINEST_EXPERT_BLOCK
        return super().shard_multiples(module)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        tensors = super().tensors(linear)
        if linear.scheme.weights.block_structure:
            # Whatever its name says, it multiplies like any other scale.
            tensors["weight_scale_inv"] = tensors.pop("weight_scale")
        return tensors

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        return super().read(scheme, {name.removesuffix("_inv"): tensors[name] for name in tensors})
