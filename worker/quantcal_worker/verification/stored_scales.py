"""Checks the input and KV scales in a checkpoint's files against the statistics."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Final, NamedTuple

import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import cache_site, site_of
from quantcal_worker.quantization.activation_scales import static_amax
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.scaling import input_scale
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage import Folder
from quantcal_worker.storage.safetensors import StoredTensor
from quantcal_worker.storage.tensor_stream import DTYPES

ScalesBySite = dict[str, list[float]]

_TOLERANCE: Final = 2**-7
"""An engine may hold a scale in bfloat16."""
_READ_TOGETHER: Final = 2**22
"""Scales within this many bytes are read at once. A large model has tens of thousands."""


class ExpectedScale(NamedTuple):
    site: str
    values: list[float] | None
    """The values, or None for a smoothed input, whose smoothing scales are in no file."""
    is_reciprocal: bool = False
    """Whether the file holds the reciprocals of those values."""


def expected_scales(layout: Layout, ranges: Ranges) -> dict[str, ExpectedScale]:
    """Returns what each stored input and KV scale must be, by the name of its tensor."""
    plan, scales = layout.plan, dict[str, ExpectedScale]()
    smoothed = {name for mapping in plan.smoothing for name in mapping.balance_layers}
    for module in plan.modules.values():
        if not (args := module.scheme.static_input):
            continue
        dtype = layout.format.scale_dtype(layout.linear(module, module.members[0]))
        scale = input_scale(static_amax(ranges, module.name, args), args, dtype)
        values = None if module.name in smoothed else scale.tolist()
        suffix, is_reciprocal = layout.format.input_scale(args)
        expected = ExpectedScale(site_of(module.name), values, is_reciprocal)
        scales |= {f"{member}.{suffix}": expected for member in module.members}
    written = layout.kv_scales(ranges).items()
    for (attention, side), (name, scale) in zip(plan.kv_scales, written, strict=True):
        scales[name] = ExpectedScale(cache_site(attention, side), scale.flatten().tolist())
    return scales


def read_scales(
    wanted: Mapping[str, ExpectedScale], tensors: Mapping[str, StoredTensor], folder: Folder
) -> ScalesBySite:
    """Refuses a wrong scale. Like an engine, it keeps the largest among a layer's experts."""
    by_site: ScalesBySite = {}
    for name, stored in _read({name: tensors[name] for name in wanted}, folder):
        site, expected, is_reciprocal = wanted[name]
        origin = "the statistics give" if expected else "another reader of its input has"
        if (expected := expected or by_site.get(site)) is not None:
            expected = _reciprocals(expected) if is_reciprocal else expected
            if not scales_agree(stored, expected):
                raise StageError(
                    Cause.WRONG_SCALE,
                    f"{name} is {format_scales(stored)}, where {origin} {format_scales(expected)}",
                )
        values = _reciprocals(stored) if is_reciprocal else stored
        by_site[site] = max(by_site.get(site, values), values)
    return by_site


def _reciprocals(values: Sequence[float]) -> list[float]:
    return [1 / value if value else math.inf for value in values]


def _read(tensors: Mapping[str, StoredTensor], folder: Folder) -> Iterator[tuple[str, list[float]]]:
    ordered = sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start))
    for (file, _), near in groupby(ordered, lambda i: (i[1].file, i[1].start // _READ_TOGETHER)):
        run = dict(near)
        start, end = min(t.start for t in run.values()), max(t.end for t in run.values())
        content = folder.read_range(file, start, end)
        for name, tensor in run.items():
            piece = bytearray(content[tensor.start - start : tensor.end - start])
            yield name, torch.frombuffer(piece, dtype=DTYPES[tensor.dtype]).tolist()


def scales_agree(found: Sequence[float], expected: Sequence[float]) -> bool:
    pairs = zip(found, expected, strict=False)
    return len(found) == len(expected) and all(math.isclose(*p, rel_tol=_TOLERANCE) for p in pairs)


def format_scales(values: Sequence[float]) -> str:
    shown = ", ".join(f"{value:.4g}" for value in values[:8])
    return f"{shown}, ..." if len(values) > 8 else shown
