"""Turns a checkpoint's stored tensors back into a plain model's, as its loader would read them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

import torch

from quantcal_worker.common import fp4
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.quantization.scaling import expand
from quantcal_worker.storage.tensor_stream import NamedTensor

_MXFP4_PARTS: Final = ("_weight_packed", "_weight_scale")


def dequantize(
    plan: QuantizationPlan, names: Iterable[str], stored: Iterable[NamedTensor]
) -> Iterator[NamedTensor]:
    """`stored` has the tensors of these `names` in any order. KV scales are left out."""
    format_ = FORMATS[plan.format]
    kv_scales = tuple(format_.KV_TENSOR.format(attention="", side=side) for side in "kv")
    schemes = {member: each.scheme for each in plan.modules.values() for member in each.members}
    counts = Counter(name.rpartition(".")[0] for name in names)
    waiting = defaultdict[str, dict[str, torch.Tensor]](dict)
    for name, tensor in stored:
        module, _, suffix = name.rpartition(".")
        if plan.has_mxfp4_experts and suffix.endswith(_MXFP4_PARTS):
            weight, _, part = name.rpartition("_")
            waiting[weight][part] = tensor
            if len(waiting[weight]) == len(_MXFP4_PARTS):
                # vLLM takes a plain expert of gpt-oss as [inputs, outputs].
                yield weight, _from_mxfp4(**waiting.pop(weight)).T
            continue
        if module not in schemes:
            if not name.endswith(kv_scales):
                yield name, tensor
            continue
        waiting[module][suffix] = tensor
        if len(waiting[module]) == counts[module]:
            values = format_.read(schemes[module], waiting.pop(module))
            scales = expand(values.weight_scale, schemes[module].weights, *values.weight.shape)
            yield f"{module}.weight", values.weight.float() * scales
            if values.bias is not None:
                yield f"{module}.bias", values.bias


def _from_mxfp4(packed: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    groups = fp4.unpack(packed).view(*scale.shape, -1)
    return (groups * fp4.from_e8m0(scale)[..., None]).flatten(1)
