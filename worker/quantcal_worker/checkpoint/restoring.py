"""Turns a checkpoint's stored tensors back into a plain model's, by its loader's formula."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import torch

from quantcal_api.spec import Quantization
from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.formats import FORMATS
from quantcal_worker.checkpoint.methods import method_for
from quantcal_worker.checkpoint.numerics.scaling import spread
from quantcal_worker.checkpoint.stream import Piece


def restore(
    quantization: Quantization, names: Collection[str], stored: Iterable[Piece]
) -> Iterator[Piece]:
    """`stored` has the tensors of these `names` in any order. KV scales are left out."""
    format_ = FORMATS[quantization.format]
    kv_scales = tuple(format_.KV_TENSOR.format(attention="", side=side) for side in "kv")
    quantized = {name.rpartition(".")[0] for name in names if ".weight_scale" in name}
    sizes = Counter(name.rpartition(".")[0] for name in names)
    waiting = defaultdict[str, dict[str, torch.Tensor]](dict)
    for name, tensor in stored:
        module, _, part = name.rpartition(".")
        if module in quantized:
            waiting[module][part] = tensor
            if len(waiting[module]) == sizes[module]:
                yield from _plain(quantization, module, waiting.pop(module))
        elif not name.endswith(kv_scales):
            yield name, tensor


def _plain(
    quantization: Quantization, module: str, parts: dict[str, torch.Tensor]
) -> Iterator[Piece]:
    method = method_for(quantization, modules.place_of(module))
    values = FORMATS[quantization.format].read(method, parts)
    rows, columns = values.weight.shape
    weights = replace(method.weights, group_size=columns // values.weight_scale.shape[1])
    scales = spread(values.weight_scale, weights, rows, columns)
    yield f"{module}.weight", values.weight.float() * scales
    if values.bias is not None:
        yield f"{module}.bias", values.bias
