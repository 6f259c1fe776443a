"""Finds where smoothing is safe: at a tensor whose producer and every reader are known.

The producer's outputs are divided by a scale for each channel, and each reader's columns are
multiplied by it. Missing a reader would change the model.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

from quantcal_worker.model.families.base import SmoothingRules, is_gate
from quantcal_worker.model.names import experts_of, layer_of, pattern_of
from quantcal_worker.quantization.plan import FusedModule, Members, SmoothingMapping

_Linears = Mapping[str, FusedModule | None]
"""Each linear module of one layer, with its fused module if it is quantized."""


@dataclass(frozen=True)
class Unsmoothed:
    """Quantized modules whose input cannot be smoothed."""

    balance_layers: tuple[str, ...]
    reason: str


def find_mappings(
    rules: SmoothingRules,
    tensors: Container[str],
    quantized: Iterable[FusedModule],
    ignored: Mapping[str, Members],
) -> Iterator[SmoothingMapping | Unsmoothed]:
    """A module that the job leaves as it is takes part in no mapping, unless it is a gate."""
    layers = defaultdict[str, dict[str, FusedModule | None]](dict)
    for module in quantized:
        layers[layer_of(module.name)] |= dict.fromkeys(module.members, module)
    for members in ignored.values():
        layers[layer_of(members[0])] |= dict.fromkeys(members)
    for layer, linears in layers.items():
        for found in (*_at_norms(rules, layer, linears), *_at_down_projections(rules, linears)):
            if isinstance(found, Unsmoothed) or f"{found.smooth_layer}.weight" in tensors:
                yield found
            else:
                reason = f"there is no {pattern_of(found.smooth_layer)}"
                yield Unsmoothed(found.balance_layers, reason)


def _at_norms(
    rules: SmoothingRules, layer: str, linears: _Linears
) -> Iterator[SmoothingMapping | Unsmoothed]:
    short = {name.removeprefix(f"{layer}."): module for name, module in linears.items()}
    short = {name: each for name, each in short.items() if not re.fullmatch(rules.others, name)}
    patterns = rules.norm_readers
    if unknown := [name for name in short if not re.fullmatch("|".join(patterns.values()), name)]:
        if fused := _fused_names(short):
            reason = f"{pattern_of(unknown[0])} is not known, and might read any of the norms"
            yield Unsmoothed(fused, reason)
        return
    for norm, pattern in patterns.items():
        readers = {name: module for name, module in short.items() if re.fullmatch(pattern, name)}
        unquantized = [name for name, module in readers.items() if module is None]
        if not (fused := _fused_names(readers)):
            continue
        if others := [name for name in unquantized if not is_gate(f"{layer}.{name}")]:
            reason = f"{pattern_of(others[0])} reads the same norm, and is not quantized"
            yield Unsmoothed(fused, reason)
        else:
            routers = tuple(f"{layer}.{name}" for name in unquantized)
            yield SmoothingMapping(
                smooth_layer=f"{layer}.{norm}",
                balance_layers=fused,
                routers=routers,
                offset=rules.norm_offset,
            )


def _at_down_projections(
    rules: SmoothingRules, linears: _Linears
) -> Iterator[SmoothingMapping | Unsmoothed]:
    for name, down in linears.items():
        parent, _, leaf = name.rpartition(".")
        if leaf not in rules.up_projections or down is None:
            continue
        up, fused = rules.up_projections[leaf], (down.name,)
        if linears.get(f"{parent}.{up}") is None:
            yield Unsmoothed(fused, f"there is no quantized {up} to fold the scales into")
        elif down.scheme.static_input and experts_of(name):
            yield Unsmoothed(fused, "a static scale needs peaks that are not kept for each expert")
        else:
            yield SmoothingMapping(
                smooth_layer=f"{parent}.{up}", balance_layers=fused, power=rules.up_power
            )


def _fused_names(linears: _Linears) -> tuple[str, ...]:
    return tuple(dict.fromkeys(module.name for module in linears.values() if module))
