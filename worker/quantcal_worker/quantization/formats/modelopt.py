"""The format of NVIDIA's ModelOpt. A `kv_cache_scheme` in it turns vLLM's FP8 cache on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Final

import torch

from quantcal_api.schemes import QuantDType, QuantizationScheme
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import tower_of, whole_module
from quantcal_worker.quantization.formats.base import (
    Document,
    Format,
    Linear,
    Quantized,
    TensorOwners,
    TensorSpec,
)
from quantcal_worker.quantization.plan import QuantizationPlan

_PRODUCER: Final = {"name": "modelopt"}
"""Loaders know the format by this name."""
_FP8_CACHE: Final = {"dynamic": False, "num_bits": 8, "type": "float"}


class ModelOpt(Format):
    KV_TENSOR = "{attention}.{side}_proj.{side}_scale"
    LOADS_IN_FLOAT32 = False

    def config(self, plan: QuantizationPlan) -> Document:
        settings = {"quant_method": "modelopt", "producer": _PRODUCER, **_algorithm(plan)}
        cache = {"kv_cache_scheme": _FP8_CACHE} if plan.kv_cache else {}
        return {"quantization_config": settings | {"ignore": _exclusions(plan)} | cache}

    def documents(self, plan: QuantizationPlan, owners: TensorOwners) -> dict[str, Document]:
        """Older loaders read this file, and not config.json."""
        settings = _algorithm(plan) | {
            "kv_cache_quant_algo": "FP8" if plan.kv_cache else None,
            "exclude_modules": _exclusions(plan),
        }
        return {"hf_quant_config.json": {"producer": _PRODUCER, "quantization": settings}}

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        if "per-head" in plan.kv_cache.values():
            return (
                "cannot hold per-head KV scales: use compressed-tensors, or per-tensor granularity"
            )
        modules = plan.modules.values()
        names = {whole_module(n): None for each in modules for n in (each.name, *each.members)}
        for excluded in _exclusions(plan):
            if taken := next((name for name in names if excluded.strip("*") in name), None):
                return (
                    f"cannot leave {excluded} unquantized, because its loader would also leave out "
                    f"{taken}, whose name contains that one. Ignore both, or use compressed-tensors"
                )
        return None

    def why_draft_unloadable(self, family: Family) -> str | None:
        if family.names_draft_head:
            return None
        return "its head has no name by which the modelopt format could keep it in 16 bits"

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        tensors = super().tensors(linear)
        if linear.scheme.static_input:
            tensors["input_scale"] = tensors["input_scale"]._replace(shape=())
        if linear.scheme.weights.dtype is QuantDType.FP8:
            return tensors | {"weight_scale": tensors["weight_scale"]._replace(shape=())}
        return tensors | {
            "weight_scale_2": TensorSpec(torch.float32, (), lambda q: torch.tensor(q.global_scale))
        }

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        if scheme.weights.dtype is QuantDType.FP8:
            return super().read(scheme, {**tensors, "weight_scale": tensors["weight_scale"][None]})
        values = super().read(scheme, tensors)
        return replace(values, weight_scale=values.weight_scale * tensors["weight_scale_2"])


def _algorithm(plan: QuantizationPlan) -> Document:
    if len({group.scheme for group in plan.groups}) == 1:
        return _settings(plan.groups[0].scheme)
    layers = {
        name: _settings(module.scheme)
        for module in plan.modules.values()
        for whole in map(whole_module, module.members)
        for name in (whole, *plan.aliases.get(whole, ()))
    }
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _settings(scheme: QuantizationScheme) -> Document:
    if scheme.weights.dtype is QuantDType.FP8:
        return {"quant_algo": "FP8"}
    name = "NVFP4" if scheme.input_activations else "W4A16_NVFP4"
    return {"quant_algo": name, "group_size": scheme.weights.group_size}


def _exclusions(plan: QuantizationPlan) -> list[str]:
    """The loader leaves out each module whose name contains one of these, or matches it."""

    def entry(module: str) -> str:
        if tower := tower_of(module):
            # Each loader has names of its own for the modules in a tower.
            return f"*{tower.rpartition('.')[2]}*"
        return whole_module(module)

    # A draft has a head even if the files have none, and the loader would quantize it.
    heads = ["*.head"] if any(name.endswith(".eh_proj") for name in plan.ignored) else []
    return [*dict.fromkeys(map(entry, plan.ignore_list)), *heads]
