"""vllm-ascend's ModelSlim format, in which a file of its own lists every tensor's type."""

from collections.abc import Mapping
from typing import Final

import torch

from quantcal_api.outcome import Cause
from quantcal_api.schemes import QuantizationScheme
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import experts_of
from quantcal_worker.quantization.formats.base import (
    Document,
    Format,
    Linear,
    Quantized,
    TensorOwners,
    TensorSpec,
)
from quantcal_worker.quantization.plan import QuantizationPlan

_FLOAT: Final = "FLOAT"


class Ascend(Format):
    SERVER = f"{Format.SERVER} --quantization ascend"

    def config(self, plan: QuantizationPlan) -> Document:
        return {}

    def documents(self, plan: QuantizationPlan, owners: TensorOwners) -> dict[str, Document]:
        by_module = {name: _quant_type(module.scheme) for name, module in plan.modules.items()}
        types = {
            name: by_module[owner.name] if owner and not name.endswith(".bias") else _FLOAT
            for name, owner in owners
            # One such key would give every RMSNorm of the model a bias.
            if "norm.bias" not in name
        }
        types.setdefault("lm_head.weight", _FLOAT)
        # The loader looks here for the experts of a family that it has no table for.
        for name in (*plan.ignored, *by_module):
            if experts := experts_of(name):
                types[f"{experts}.weight"] = by_module.get(name, _FLOAT)
        overall = min(by_module.values(), key=("W8A8_MIX", "W8A8", "W8A8_DYNAMIC").index)
        header = {"version": "1.0.0", "model_quant_type": overall, "group_size": 0}
        return {"quant_model_description.json": header | types}

    def unknown_to_vllm(self, plan: QuantizationPlan) -> str | None:
        return "the ascend format"

    def scale_dtype(self, linear: Linear) -> torch.dtype:
        return linear.model_dtype

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        rows, tensors = linear.rows, super().tensors(linear)
        tensors["weight_offset"] = TensorSpec(torch.float32, (rows, 1), lambda _: torch.zeros(rows))
        if "bias" in tensors:
            tensors["bias"] = tensors["bias"]._replace(dtype=torch.float32)
        if not linear.scheme.static_input:
            return tensors
        # For a float16 model the operator takes the float32's bits in an int64.
        as_bits = TensorSpec(torch.int64, (rows,), lambda q: _output_scale(q).view(torch.int32))
        as_float = TensorSpec(torch.float32, (rows,), _output_scale)
        return tensors | {
            "input_offset": TensorSpec(torch.float32, (1,), lambda _: torch.zeros(1)),
            "deq_scale": as_bits if linear.model_dtype is torch.float16 else as_float,
            "quant_bias": TensorSpec(torch.int32, (rows,), _integer_bias),
        }

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        """A module whose static scale is optional is read with it, which loses more."""
        if not scheme.static_input:
            return super().read(scheme, tensors)
        output, inputs = tensors["deq_scale"], tensors["input_scale"]
        if output.dtype is torch.int64:
            output = output.int().view(torch.float32)
        steps = tensors["quant_bias"] + tensors["input_offset"] * tensors["weight"].sum(1)
        bias = steps * output if "bias" in tensors else None
        return Quantized(tensors["weight"], (output / inputs)[:, None], inputs, bias)


def _quant_type(scheme: QuantizationScheme) -> str:
    if not (inputs := scheme.static_input):
        return "W8A8_DYNAMIC"
    return "W8A8_MIX" if inputs.dynamic == "optional" else "W8A8"


def _output_scale(module: Quantized) -> torch.Tensor:
    assert module.input_scale is not None
    return module.input_scale * module.weight_scale.flatten()


def _integer_bias(module: Quantized) -> torch.Tensor:
    """Inputs are symmetric, so there is no offset to make up for."""
    if module.bias is None:
        return torch.zeros(len(module.weight))
    steps = (module.bias.double() / _output_scale(module)).round()
    if steps.abs().max() >= 2**31:
        raise StageError(
            Cause.INVALID_MODEL, "its bias overflows an int32: add it to quantization.ignore"
        )
    return steps
