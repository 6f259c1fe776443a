"""Follows each input and KV scale from the statistics into the files, and on into the engine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Final, NamedTuple

import torch

from quantcal_api.outcome import Cause, Failure
from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.inventory import DTYPES
from quantcal_worker.checkpoint.numerics.scaling import input_scale
from quantcal_worker.checkpoint.scales import Scales
from quantcal_worker.collect.heads import heads_on_rank
from quantcal_worker.errors import StageError, some
from quantcal_worker.source.tensors import StoredTensor
from quantcal_worker.storage import Folder

BySite = dict[str, list[float]]

_TOLERANCE: Final = 2**-7
"""An engine may hold a scale in bfloat16."""
_READ_TOGETHER: Final = 2**22
"""Bytes. A large model has tens of thousands of scales, most of them side by side."""


class Expected(NamedTuple):
    site: str
    values: list[float] | None
    """None for a smoothed input, whose factors are in no file."""


def expected(blueprint: Blueprint, statistics: Scales) -> dict[str, Expected]:
    """By the name of the tensor."""
    smoothed = {module for fold in blueprint.folds for module in fold.modules}
    scales = {}
    for group in blueprint.selection.groups:
        if not (group.method.inputs and group.method.is_static):
            continue
        dtype = blueprint.format.scale_dtype(blueprint.linear(group, group.members[0]))
        scale = input_scale(statistics.input_peak(group.name), group.method.inputs.number, dtype)
        for member in group.members:
            values = None if member in smoothed else scale.tolist()
            scales[f"{member}.input_scale"] = Expected(modules.site_of(group.name), values)
    written = blueprint.kv_scales(statistics).items()
    for (attention, side), (name, scale) in zip(blueprint.caches, written, strict=True):
        scales[name] = Expected(modules.cache_site(attention, side), scale.flatten().tolist())
    return scales


def stored(
    wanted: Mapping[str, Expected], tensors: Mapping[str, StoredTensor], folder: Folder
) -> BySite:
    """Refuses one that is not as expected. Of a layer's experts, engines keep the largest."""
    by_site: BySite = {}
    for name, values in _read({name: tensors[name] for name in wanted}, folder):
        site, right = wanted[name]
        if right is not None and not _agree(values, right):
            raise StageError(
                Cause.WRONG_SCALE,
                f"{name} is {_show(values)}, where the statistics give {_show(right)}",
            )
        by_site[site] = max(by_site.get(site, values), values)
    return by_site


def not_loaded(wanted: BySite, ranks: Sequence[BySite]) -> Failure | None:
    """`ranks` has what each of the engine's holds."""
    wrong: dict[str, str] = {}
    for rank, held in enumerate(ranks):
        for site, values in wanted.items():
            mine = heads_on_rank(values, rank, len(ranks))
            if not _agree(found := held.get(site, []), mine):
                wrong.setdefault(site, f"{_show(found) or 'no scale'} in place of {_show(mine)}")
    if not wrong:
        return None
    message = f"vLLM did not load the scale of {some(list(wrong))}"
    return Failure(
        cause=Cause.SCALE_NOT_LOADED, message=f"{message}: it holds {next(iter(wrong.values()))}"
    )


def _read(tensors: Mapping[str, StoredTensor], folder: Folder) -> Iterator[tuple[str, list[float]]]:
    ordered = sorted(tensors.items(), key=lambda item: (item[1].file, item[1].start))
    for (file, _), near in groupby(ordered, lambda i: (i[1].file, i[1].start // _READ_TOGETHER)):
        run = dict(near)
        start, end = min(t.start for t in run.values()), max(t.end for t in run.values())
        content = folder.read_range(file, start, end)
        for name, tensor in run.items():
            piece = bytearray(content[tensor.start - start : tensor.end - start])
            yield name, torch.frombuffer(piece, dtype=DTYPES[tensor.dtype]).tolist()


def _agree(found: Sequence[float], right: Sequence[float]) -> bool:
    pairs = zip(found, right, strict=False)
    return len(found) == len(right) and all(math.isclose(*p, rel_tol=_TOLERANCE) for p in pairs)


def _show(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:8]) + ", ..." * (len(values) > 8)
