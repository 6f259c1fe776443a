"""Turns a checkpoint's stored tensors back into a plain model's, as its loader would read them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import torch

from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.quantization.scaling import expand
from quantcal_worker.storage.tensor_stream import NamedTensor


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
