"""Whether statistics that name no model could be this one's, as far as their keys tell."""

import re
from collections.abc import Iterable

from quantcal_worker.source.model import SourceModel
from quantcal_worker.source.stacked import unstack
from quantcal_worker.statistics.gaps import Peaks
from quantcal_worker.statistics.names import split_expert

_LAYER = re.compile(r"\blayers\.(\d+)\.")


def misfit(peaks: Peaks, source: SourceModel) -> str | None:
    """The first difference, in words."""
    drafts = _layers(source.config.mtp_layers)
    tensors = unstack(source.tensors, source.config.model_type)
    experts = _experts_by_layer(tensors)
    for what, stored, actual in (
        ("layer", _layers(peaks), _layers(tensors)),
        ("experts in layer", _sparse_layers(peaks), _sparse_layers(tensors)),
    ):
        if extra := stored - actual:
            return f"they have {what} {min(extra)}, and the model does not"
        if lacking := actual - stored - drafts:
            return f"the model has {what} {min(lacking)}, and they do not"

    listed: dict[str, set[int]] = {}
    for layer_key, expert in filter(None, map(split_expert, peaks)):
        listed.setdefault(layer_key, set()).add(expert)
    for key, numbers in listed.items():
        # A stack of an unknown layout has no count here, and is refused with the checkpoint.
        for count in (experts[layer] for layer in _layers([key]) & experts.keys()):
            if numbers != set(range(count)):
                return (
                    f"{key} has {len(numbers)} experts, numbered up to {max(numbers)}, "
                    f"and the model has {count}"
                )

    heads = source.config.kv_heads
    for key, seen in peaks.items():
        if heads and isinstance(seen, list) and len(seen) != heads:
            return f"{key} has {len(seen)} KV heads, and the model has {heads}"
    return None


def _layers(names: Iterable[str]) -> set[int]:
    return {int(found[1]) for name in names if (found := _LAYER.search(name))}


def _sparse_layers(names: Iterable[str]) -> set[int]:
    return _layers(name for name in names if ".experts." in name)


def _experts_by_layer(tensors: Iterable[str]) -> dict[int, int]:
    counts: dict[int, int] = {}
    modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    for key, expert in filter(None, map(split_expert, modules)):
        for layer in _layers([key]):
            counts[layer] = max(counts.get(layer, 0), expert + 1)
    return counts
