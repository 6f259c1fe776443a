"""vllm-ascend's ModelSlim format. A file of its own lists every tensor's type."""

from collections.abc import Mapping
from typing import Final

import torch

from quantcal_api.outcome import Cause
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
from quantcal_worker.checkpoint.methods import Method
from quantcal_worker.errors import StageError

_FLOAT: Final = "FLOAT"


class Ascend(Format):
    SERVER = f"{Format.SERVER} --quantization ascend"

    def settings(self, contents: Contents) -> Document:
        return {}

    def documents(self, contents: Contents) -> dict[str, Document]:
        selection = contents.selection
        kinds = {group.name: _kind(group.method) for group in selection.groups}
        types = {
            name: kinds[owner] if owner and not name.endswith(".bias") else _FLOAT
            for name, owner in contents.owners.items()
            # One such key would give every RMSNorm of the model a bias.
            if "norm.bias" not in name
        }
        types.setdefault("lm_head.weight", _FLOAT)
        # The loader looks here for the experts of a family that it has no table for.
        for name in (*selection.ignored, *kinds):
            if experts := modules.experts_of(name):
                types[f"{experts}.weight"] = kinds.get(name, _FLOAT)
        overall = min(kinds.values(), key=("W8A8_MIX", "W8A8", "W8A8_DYNAMIC").index)
        header = {"version": "1.0.0", "model_quant_type": overall, "group_size": 0}
        return {"quant_model_description.json": header | types}

    def unknown_to_vllm(self, kv_cache: Mapping[str, KvForm]) -> str | None:
        return "the ascend format"

    def scale_dtype(self, linear: Linear) -> torch.dtype:
        return linear.model_dtype

    def parts(self, linear: Linear) -> dict[str, Part]:
        rows, parts = linear.rows, super().parts(linear)
        parts["weight_offset"] = Part(torch.float32, (rows, 1), lambda _: torch.zeros(rows))
        if "bias" in parts:
            parts["bias"] = parts["bias"]._replace(dtype=torch.float32)
        if not linear.method.is_static:
            return parts
        # For a float16 model the operator takes the float32's bits in an int64.
        as_bits = Part(torch.int64, (rows,), lambda q: _output_scale(q).view(torch.int32))
        as_float = Part(torch.float32, (rows,), _output_scale)
        return parts | {
            "input_offset": Part(torch.float32, (1,), lambda _: torch.zeros(1)),
            "deq_scale": as_bits if linear.model_dtype is torch.float16 else as_float,
            "quant_bias": Part(torch.int32, (rows,), _integer_bias),
        }

    def read(self, method: Method, parts: Mapping[str, torch.Tensor]) -> Quantized:
        """A module that has both forms is read in the static one, which loses more."""
        if not method.is_static:
            return super().read(method, parts)
        output, inputs = parts["deq_scale"], parts["input_scale"]
        if output.dtype is torch.int64:
            output = output.int().view(torch.float32)
        steps = parts["quant_bias"] + parts["input_offset"] * parts["weight"].sum(1)
        bias = steps * output if "bias" in parts else None
        return Quantized(parts["weight"], (output / inputs)[:, None], inputs, bias)


def _kind(method: Method) -> str:
    if not method.is_static:
        return "W8A8_DYNAMIC"
    return "W8A8_MIX" if method.inputs and method.inputs.dynamic else "W8A8"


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
