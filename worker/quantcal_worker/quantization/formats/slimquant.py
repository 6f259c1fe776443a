"""`slimquant_w4a8`, for Hygon's fork of SGLang: INT4 routed experts, and INT8 for all else."""

from collections.abc import Mapping

import torch

from quantcal_api.schemes import QuantDType, QuantizationScheme
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import experts_of
from quantcal_worker.quantization.formats.base import (
    Document,
    Format,
    Linear,
    Quantized,
    TensorSpec,
)
from quantcal_worker.quantization.formats.sglang import SgLang
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan


class SlimQuant(Format):
    SERVER = SgLang.SERVER
    EXPERT_PARALLEL = SgLang.EXPERT_PARALLEL
    ALSO_QUANTIZES = (".kv_b_proj",)  # The loader has no ignore list, and takes it for INT8.

    def config(self, plan: QuantizationPlan) -> Document:
        settings = {"quant_method": "slimquant_w4a8", "activation_scheme": "dynamic"}
        return {"quantization_config": settings}

    def unknown_to_vllm(self, plan: QuantizationPlan) -> str | None:
        return "the slimquant format"

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        if left := list(filter(family.is_quantizable, plan.ignored)):
            return f"has no ignore list, so its loader would take {left[0]} for INT8"
        if not any(map(experts_of, plan.modules)):
            return "has 4-bit weights only in routed experts, and this model has none"
        return None

    def shard_multiples(self, module: FusedModule) -> tuple[int, int]:
        if module.scheme.weights.dtype is QuantDType.INT4:
            return 64 // len(module.members), 32  # The loader repacks tiles of this shape.
        return super().shard_multiples(module)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        tensors = super().tensors(linear)
        if linear.scheme.weights.dtype is not QuantDType.INT4:
            return tensors
        pairs = (linear.rows, linear.columns // 2)
        return tensors | {
            "weight": TensorSpec(torch.int8, pairs, lambda q: pack(q.weight)),
            # The kernel reads each value as the upper half of a byte, so 16 times larger.
            "weight_scale": tensors["weight_scale"]._replace(make=lambda q: q.weight_scale / 16),
        }

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        if scheme.weights.dtype is not QuantDType.INT4:
            return super().read(scheme, tensors)
        upper_halves = torch.stack([tensors["weight"] & -16, tensors["weight"] << 4], dim=-1)
        return super().read(scheme, {**tensors, "weight": upper_halves.flatten(1)})


def pack(values: torch.Tensor) -> torch.Tensor:
    """Packs two values into a byte, in two's complement, with the first in the upper bits."""
    nibbles = values.view(torch.uint8) & 0xF
    return (nibbles[:, 0::2] << 4 | nibbles[:, 1::2]).view(torch.int8)
