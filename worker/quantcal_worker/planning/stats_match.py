"""Checks that statistics which name no model have this model's layers and experts."""

from collections.abc import Iterable

from quantcal_worker.model.names import split_expert, split_model_layer
from quantcal_worker.model.source import SourceModel
from quantcal_worker.statistics.observation import AmaxBySite


def find_mismatch(amax: AmaxBySite, source: SourceModel) -> str | None:
    """Describes the first difference between the statistics and the model, if there is one."""
    drafts = _layers(f"{prefix}eh_proj" for prefix in source.config.mtp_layers)
    tensors = source.unstacked
    experts = _experts_by_layer(tensors)
    for what, stored, actual in (
        ("layer", _layers(amax), _layers(tensors)),
        ("experts in layer", _sparse_layers(amax), _sparse_layers(tensors)),
    ):
        if extra := stored - actual:
            return f"the statistics have {what} {min(extra)}, and the model does not"
        if lacking := actual - stored - drafts:
            return f"the model has {what} {min(lacking)}, and the statistics do not"

    listed: dict[str, set[int]] = {}
    for layer_key, expert in filter(None, map(split_expert, amax)):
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
    for key, seen in amax.items():
        if heads and isinstance(seen, list) and len(seen) != heads:
            return f"{key} has {len(seen)} KV heads, and the model has {heads}"
    return None


def _layers(names: Iterable[str]) -> set[int]:
    return {number for number, _ in filter(None, map(split_model_layer, names))}


def _sparse_layers(names: Iterable[str]) -> set[int]:
    return _layers(name for name in names if ".experts." in name)


def _experts_by_layer(tensors: Iterable[str]) -> dict[int, int]:
    counts: dict[int, int] = {}
    modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    for key, expert in filter(None, map(split_expert, modules)):
        for layer in _layers([key]):
            counts[layer] = max(counts.get(layer, 0), expert + 1)
    return counts
