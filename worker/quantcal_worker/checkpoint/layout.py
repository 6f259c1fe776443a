"""Decides what happens to each source tensor and which file it goes to, from headers alone."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.stacked import unstack
from quantcal_worker.errors import StageError
from quantcal_worker.packing import pack
from quantcal_worker.source.tensors import StoredTensor

SHARD_BYTES = 2**30
"""Of source tensors. A shard is built in memory."""

_FLOATS = ("BF16", "F16", "F32")


@dataclass(frozen=True)
class Group:
    """Modules that the engine fuses into one, and that therefore share their scales."""

    name: str
    members: tuple[str, ...]

    @property
    def weights(self) -> list[str]:
        return [f"{member}.weight" for member in self.members]


@dataclass(frozen=True)
class Shard:
    file: str
    groups: list[Group]
    copied: list[str]


@dataclass(frozen=True)
class Layout:
    tensors: Mapping[str, StoredTensor]
    """The source's, under the names that they are written by."""
    shards: list[Shard]
    ignored: list[Group]
    """Linear modules that keep their weights. A loader must be told of each."""
    attention: list[str]
    idle_rules: list[str]

    @property
    def groups(self) -> list[Group]:
        return [group for shard in self.shards for group in shard.groups]

    @property
    def ignored_names(self) -> list[str]:
        """Some loaders look for a fused module's own name, and others for its members'."""
        names = (
            name
            for group in self.ignored
            for name in (*group.members, modules.experts_of(group.name) or group.name)
        )
        return list(dict.fromkeys(names))


def lay_out(
    tensors: Mapping[str, StoredTensor],
    ignore: Sequence[str],
    uncalibrated: tuple[str, ...] = (),
    shard_bytes: int = SHARD_BYTES,
) -> Layout:
    """Modules under the `uncalibrated` prefixes have no statistics, and keep their weights."""
    _check_patterns(ignore)
    tensors = unstack(tensors)
    linears = _linear_groups(tensors)
    calibrated = [group for group in linears if not group.name.startswith(uncalibrated)]
    quantized = [group for group in calibrated if not _is_ignored(group, ignore)]
    if not quantized:
        raise StageError(
            Cause.INVALID_SPEC,
            "nothing is left to quantize: the model has no linear module in `layers` that "
            "quantization.ignore does not match",
        )
    names = [name for group in linears for name in (group.name, *group.members)]
    kept = set(linears) - set(quantized)
    _check_experts_go_together(quantized, kept)
    return Layout(
        tensors=tensors,
        shards=_shards(tensors, quantized, shard_bytes),
        ignored=[group for group in linears if group in kept],
        attention=[found for group in calibrated if (found := modules.attention_of(group.name))],
        idle_rules=[rule for rule in ignore if not any(modules.matches(rule, n) for n in names)],
    )


def _check_patterns(rules: Sequence[str]) -> None:
    for rule in rules:
        try:
            modules.matches(rule, "")
        except re.error as error:
            raise StageError(
                Cause.INVALID_SPEC, f"quantization.ignore: {rule} is not a pattern: {error}"
            ) from error


def _linear_groups(tensors: Mapping[str, StoredTensor]) -> list[Group]:
    linears = {
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and "embed_" not in name
    }
    members = defaultdict(list)
    for module in sorted(linears, key=_natural_order):
        members[modules.fused_name(module, linears)].append(module)
    # A tied head has no tensor, but loaders still build the module.
    members.setdefault("lm_head", ["lm_head"])
    return [Group(name, tuple(found)) for name, found in members.items()]


def _is_ignored(group: Group, rules: Sequence[str]) -> bool:
    def matched(name: str) -> bool:
        return any(modules.matches(rule, name) for rule in rules)

    if not modules.is_quantizable(group.name) or matched(group.name):
        return True
    spared = [member for member in group.members if not matched(member)]
    if spared and len(spared) < len(group.members):
        raise StageError(
            Cause.INVALID_SPEC,
            f"quantization.ignore matches only part of {group.name}, which engines run as one "
            f"module: ignore {' and '.join(spared)} too",
        )
    return not spared


def _check_experts_go_together(quantized: list[Group], kept: set[Group]) -> None:
    layers = [{modules.experts_of(group.name) for group in part} for part in (quantized, kept)]
    if split := sorted(layer for layer in layers[0] & layers[1] if layer):
        raise StageError(
            Cause.INVALID_SPEC,
            f"quantization.ignore matches only part of {split[0]}, which engines run as one "
            "module: ignore all of these experts or none",
        )


def _shards(tensors: Mapping[str, StoredTensor], groups: list[Group], budget: int) -> list[Shard]:
    def sources(item: Group | str) -> list[str]:
        return item.weights if isinstance(item, Group) else [item]

    consumed = {name for group in groups for name in group.weights}
    for name in sorted(consumed):
        if tensors[name].dtype not in _FLOATS:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{name} is {tensors[name].dtype} already: remove `quantization` to calibrate it",
            )
    items: list[Group | str] = [*groups, *(tensors.keys() - consumed)]
    items.sort(key=lambda item: _natural_order(sources(item)[0]))
    packs = list(pack(items, lambda item: sum(tensors[n].size for n in sources(item)), budget))
    return [
        Shard(
            f"model-{number:05}-of-{len(packs):05}.safetensors",
            groups=[item for item in content if isinstance(item, Group)],
            copied=[item for item in content if isinstance(item, str)],
        )
        for number, content in enumerate(packs, 1)
    ]


def _natural_order(name: str) -> list[str]:
    """Layer 2 comes before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]
