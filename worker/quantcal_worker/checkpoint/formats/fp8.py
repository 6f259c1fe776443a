"""vLLM's `fp8` method. Its KV scales are used only with `--kv-cache-dtype fp8`."""

from collections.abc import Mapping

import torch

from quantcal_worker.checkpoint.formats.base import (
    Contents,
    Document,
    Format,
    KvForm,
    Linear,
    Part,
    Quantized,
)
from quantcal_worker.checkpoint.methods import BLOCK, Method


class Fp8(Format):
    FINEST_EXPERT_BLOCK = 32
    LOADS_IN_FLOAT32 = False

    def settings(self, contents: Contents) -> Document:
        method = contents.selection.groups[0].method
        settings: Document = {
            "quant_method": "fp8",
            "activation_scheme": "static" if method.is_static else "dynamic",
            "ignored_layers": contents.selection.ignored_names,
        }
        if method.weights.scaled_by == "block":
            settings["weight_block_size"] = [BLOCK, BLOCK]
        return {"quantization_config": settings}

    def objection(self, contents: Contents) -> str | None:
        if "per-head" in contents.kv_cache.values():
            return (
                "cannot hold per-head KV scales: use compressed-tensors, or per-tensor granularity"
            )
        return None

    def engine_arguments(self, kv_cache: Mapping[str, KvForm]) -> Document:
        return {"kv_cache_dtype": "fp8"} if kv_cache else {}

    def parts(self, linear: Linear) -> dict[str, Part]:
        parts = super().parts(linear)
        if linear.method.weights.scaled_by == "block":
            # Whatever its name says, it multiplies like any other scale.
            parts["weight_scale_inv"] = parts.pop("weight_scale")
        return parts

    def read(self, method: Method, parts: Mapping[str, torch.Tensor]) -> Quantized:
        return super().read(method, {name.removesuffix("_inv"): parts[name] for name in parts})
