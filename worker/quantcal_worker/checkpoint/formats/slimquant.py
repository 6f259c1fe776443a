"""`slimquant_w4a8`, for Hygon's fork of SGLang: INT4 routed experts, and INT8 for all else."""

from collections.abc import Mapping

import torch

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.formats.base import (
    Contents,
    Document,
    Format,
    KvForm,
    Linear,
    Part,
    Quantized,
)
from quantcal_worker.checkpoint.formats.sglang import SgLang
from quantcal_worker.checkpoint.methods import Method, Number


class SlimQuant(Format):
    SERVER = SgLang.SERVER

    def settings(self, contents: Contents) -> Document:
        settings = {"quant_method": "slimquant_w4a8", "activation_scheme": "dynamic"}
        return {"quantization_config": settings}

    def unknown_to_vllm(self, kv_cache: Mapping[str, KvForm]) -> str | None:
        return "the slimquant format"

    def objection(self, contents: Contents) -> str | None:
        selection = contents.selection
        if left := [name for name in selection.ignored if modules.is_quantizable(name)]:
            return f"has no ignore list, so its loader would take {left[0]} for INT8"
        if not any(modules.experts_of(group.name) for group in selection.groups):
            return "has 4-bit weights only in routed experts, and this model has none"
        return None

    def parts(self, linear: Linear) -> dict[str, Part]:
        parts = super().parts(linear)
        if linear.method.weights.number is not Number.INT4:
            return parts
        return parts | {
            "weight": Part(
                torch.int8, (linear.rows, linear.columns // 2), lambda q: pack(q.weight)
            ),
            # The kernel reads each value as the upper half of a byte, so 16 times larger.
            "weight_scale": parts["weight_scale"]._replace(make=lambda q: q.weight_scale / 16),
        }

    def read(self, method: Method, parts: Mapping[str, torch.Tensor]) -> Quantized:
        if method.weights.number is not Number.INT4:
            return super().read(method, parts)
        upper_halves = torch.stack([parts["weight"] & -16, parts["weight"] << 4], dim=-1)
        return super().read(method, {**parts, "weight": upper_halves.flatten(1)})


def pack(values: torch.Tensor) -> torch.Tensor:
    """Two values in a byte, in two's complement, with the first in the upper bits."""
    nibbles = values.view(torch.uint8) & 0xF
    return (nibbles[:, 0::2] << 4 | nibbles[:, 1::2]).view(torch.int8)
