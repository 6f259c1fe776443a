"""Where smoothing can be folded: a tensor whose producer and every reader are known.

The producer's outputs are divided by a factor for each channel, and each reader's columns are
multiplied by it. Missing a reader, or a norm that scales by 1 + weight, would change the model.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.selection import Group, Selection
from quantcal_worker.source.families import family_of

_MLP: Final = r"(mlp|block_sparse_moe)"
_ROUTER: Final = re.compile(rf"{_MLP}\.(gate|router\.gate|router\.layer)")
_READERS: Final = {
    "input_layernorm": re.compile(r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)"),
    "post_attention_layernorm": re.compile(
        rf"{_MLP}\.(.+\.)?(gate_proj|up_proj|w1|w3)|{_ROUTER.pattern}"
    ),
}
_READS_NO_NORM: Final = re.compile(r".*\.(o_proj|q_b_proj|kv_b_proj|down_proj|w2|head)|eh_proj")


@dataclass(frozen=True)
class Fold:
    producer: str
    """A norm, or an up_proj."""
    readers: tuple[Group, ...]
    routers: tuple[str, ...] = ()
    """They read it too, and stay unquantized."""

    @property
    def modules(self) -> list[str]:
        return [member for group in self.readers for member in group.members]


def find_folds(model_type: str, tensors: Mapping[str, object], selection: Selection) -> list[Fold]:
    """A module that the job leaves as it is takes part in none."""
    if not family_of(model_type).smoothable:
        return []
    layers: dict[str, dict[str, Group | None]] = defaultdict(dict)
    for group in selection.groups:
        layers[modules.layer_of(group.name)] |= dict.fromkeys(group.members, group)
    for members in selection.ignored.values():
        layers[modules.layer_of(members[0])] |= dict.fromkeys(members)
    folds = [
        fold
        for layer, linears in layers.items()
        for fold in (*_at_norms(layer, linears), *_at_down_projections(linears))
    ]
    return [fold for fold in folds if f"{fold.producer}.weight" in tensors]


def _at_norms(layer: str, linears: Mapping[str, Group | None]) -> Iterator[Fold]:
    short = {name.removeprefix(f"{layer}."): group for name, group in linears.items()}
    patterns = (*_READERS.values(), _READS_NO_NORM)
    if not all(any(pattern.fullmatch(name) for pattern in patterns) for name in short):
        return  # A module that is not known might read either norm.
    for norm, pattern in _READERS.items():
        readers = {name: group for name, group in short.items() if pattern.fullmatch(name)}
        unquantized = [name for name, group in readers.items() if group is None]
        groups = tuple(dict.fromkeys(group for group in readers.values() if group))
        if groups and all(_ROUTER.fullmatch(name) for name in unquantized):
            yield Fold(f"{layer}.{norm}", groups, tuple(f"{layer}.{name}" for name in unquantized))


def _at_down_projections(linears: Mapping[str, Group | None]) -> Iterator[Fold]:
    for name, down in linears.items():
        parent, _, leaf = name.rpartition(".")
        up = f"{parent}.{'w3' if leaf == 'w2' else 'up_proj'}"
        if leaf not in ("down_proj", "w2") or down is None or linears.get(up) is None:
            continue
        # A static scale needs each channel's peak, and those are not kept for each expert.
        if not (down.method.is_static and modules.experts_of(name)):
            yield Fold(up, (down,))
