"""Finds the source's linear modules, fuses them as vLLM does, and selects those to quantize."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_api.schemes import PRESETS, UNQUANTIZED, CandidateName, SchemeName
from quantcal_api.spec import Quantization
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import (
    decoder_spellings,
    experts_of,
    layer_of,
    module_key,
    natural_order,
    tower_of,
    whole_module,
)
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.ignore_rules import match_rules
from quantcal_worker.quantization.overrides import apply_overrides
from quantcal_worker.quantization.plan import Members
from quantcal_worker.storage.safetensors import StoredTensor

_EMBEDDING: Final = re.compile(r"(?<!un)embed_")
_KNOWN_OTHERS: Final = re.compile(r"\.experts\.|\.conv1d$")
_QUANTIZABLE_DTYPES: Final = ("BF16", "F16", "F32", "F8_E4M3")


@dataclass(frozen=True)
class Selection:
    quantized: dict[str, Members]
    schemes: dict[str, SchemeName]
    """The scheme of each quantized module."""
    searched: dict[str, Members]
    """The modules whose scheme a search chooses."""
    ignored: dict[str, Members]
    ignore_list: list[str]
    """Some loaders look for a fused module's own name, and others for its members'."""
    kept_experts: list[str]
    """Each `L.mlp.experts` whose tensors are copied, and not read as linear weights."""
    idle_rules: list[str]
    """The ignore rules that match nothing."""
    idle_overrides: list[str]
    """The rules of the overrides that no module follows."""
    unasked: list[str]
    """The ignored modules that no ignore rule, `quantization.modules` or search left out."""
    unrecognized: list[str]
    """The tensors of several dimensions that are no linear weights, and that no rule names."""


def select_modules(
    quantization: Quantization,
    family: Family,
    tensors: Mapping[str, StoredTensor],
    uncalibrated: tuple[str, ...],
    chosen: Mapping[str, CandidateName],
) -> Selection:
    """Modules under the `uncalibrated` prefixes have no range, so no static scale can be given.

    `chosen` has the search's choice for some of the modules that engines run whole.
    """
    linears = _fused_linears(family, tensors)
    others = _other_matrices(tensors, linears)
    names = {name for fused, members in linears.items() for name in (fused, *members)}
    names |= others.keys()
    # The report names modules by their keys, so a rule may be written either way.
    spellings = {module_key(name): name for name in names} | {name: name for name in names}
    by_rule = match_rules(quantization.ignore, spellings)
    matched = {spellings[name] for found in by_rule.values() for name in found}
    kept = _kept_experts(family, others, matched)

    forced = FORMATS[quantization.format].ALSO_QUANTIZES
    wanted = {
        name: members
        for name, members in linears.items()
        if family.is_quantizable(name) or name.endswith(forced)
    }
    only_experts = quantization.modules == "routed-experts"
    out_of_scope = {name for name in wanted if only_experts and not experts_of(name)}
    overridden, idle_overrides = apply_overrides(
        quantization,
        {name: own for name, own in wanted.items() if matched.isdisjoint((name, *own))},
        spellings,
    )
    out_of_scope -= overridden.keys()
    schemes = {
        name: overridden.get(name, quantization.scheme)
        for name, members in wanted.items()
        if name not in out_of_scope and not _is_ignored(name, members, matched)
    }
    for name in [name for name in schemes if name.startswith(uncalibrated)]:
        if PRESETS[schemes[name]].scheme_for(quantization.format, "attention").static_input:
            del schemes[name]
    searched = {n: linears[n] for n in schemes if quantization.search and n not in overridden}
    schemes |= {name: chosen.get(whole_module(name), schemes[name]) for name in searched}
    asked = {*out_of_scope, *searched}
    schemes = {name: scheme for name, scheme in schemes.items() if scheme != UNQUANTIZED}
    quantized = {name: linears[name] for name in schemes}
    if not any(map(layer_of, linears)):
        raise StageError(
            Cause.INVALID_MODEL,
            f"the model's weights are named like {max(linears, key=len)}, and only those in "
            "numbered `layers`, as in model.layers.0, can be quantized. To calibrate alone, "
            "remove `quantization`",
        )
    if not quantized:
        raise StageError(
            Cause.INVALID_SPEC,
            f"nothing is left to quantize: the model has no "
            f"{'routed experts' if only_experts else 'linear modules'} in `layers` that "
            "quantization.ignore does not match",
        )
    ignored = {name: members for name, members in linears.items() if name not in quantized}
    _check_experts_go_together(quantized, ignored)
    _check_dtypes(tensors, quantized)
    listed = [n for fused, own in ignored.items() for n in (*own, *family.loader_names(fused))]
    return Selection(
        quantized,
        schemes,
        searched,
        ignored,
        ignore_list=list(
            dict.fromkeys(n for name in (*listed, *kept) for n in decoder_spellings(name))
        ),
        kept_experts=kept,
        idle_rules=[rule for rule, found in by_rule.items() if not found],
        idle_overrides=idle_overrides,
        unasked=[
            member
            for name, members in ignored.items()
            for member in members
            if not (name in matched or member in matched or name in asked)
        ],
        unrecognized=[
            tensor
            for module, tensor in others.items()
            if not (module in matched or tower_of(module) or _KNOWN_OTHERS.search(module))
        ],
    )


def _fused_linears(family: Family, tensors: Mapping[str, StoredTensor]) -> dict[str, Members]:
    linears = {
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight")
        and len(tensor.shape) == 2
        and (tower_of(name) or not _EMBEDDING.search(name))
    }
    members = defaultdict(list)
    for module in sorted(linears, key=natural_order):
        members[family.fused_name(module, linears)].append(module)
    # A tied head has no tensor, but loaders still build the module.
    members.setdefault("lm_head", ["lm_head"])
    return {name: tuple(found) for name, found in members.items()}


def _other_matrices(
    tensors: Mapping[str, StoredTensor], linears: Mapping[str, Members]
) -> dict[str, str]:
    """Returns each one's name, by the name that a rule would match."""
    known = {f"{member}.weight" for members in linears.values() for member in members}
    return {
        name.removesuffix(".weight"): name
        for name, tensor in tensors.items()
        if name not in known and len([size for size in tensor.shape if size > 1]) > 1
    }


def _kept_experts(family: Family, others: Iterable[str], matched: Set[str]) -> list[str]:
    """Refuses experts in a layout that is not known, unless they are ignored.

    A loader would cast them as they are, with no scale and no complaint.
    """
    blocks: dict[str, None] = {}
    for name in others:
        block, is_expert, _ = name.partition(".experts.")
        if not (is_expert and family.is_quantizable(name)):
            continue
        if not (family.keeps_experts or name in matched):
            raise StageError(
                Cause.INVALID_MODEL,
                f"{name} holds experts in a layout that is not known for this family: gate and up "
                "may follow each other in it, or alternate. Add `experts` to quantization.ignore, "
                "or give each expert its own gate_proj, up_proj and down_proj weights",
            )
        blocks[f"{block}.experts"] = None
    return list(blocks)


def _is_ignored(name: str, members: Members, matched: Set[str]) -> bool:
    if name in matched:
        return True
    unmatched = [member for member in members if member not in matched]
    if 0 < len(unmatched) < len(members):
        raise StageError(
            Cause.INVALID_SPEC,
            f"quantization.ignore matches only part of {name}, which engines run as one "
            f"module: ignore {' and '.join(unmatched)} too",
        )
    return not unmatched


def _check_experts_go_together(quantized: Iterable[str], ignored: Iterable[str]) -> None:
    in_both = set(map(experts_of, quantized)) & set(map(experts_of, ignored))
    if split := sorted(filter(None, in_both)):
        raise StageError(
            Cause.INVALID_SPEC,
            f"quantization.ignore matches only part of {split[0]}, which engines run as one "
            "module: ignore all of these experts or none",
        )


def _check_dtypes(tensors: Mapping[str, StoredTensor], quantized: Mapping[str, Members]) -> None:
    for name in (f"{member}.weight" for members in quantized.values() for member in members):
        if tensors[name].dtype not in _QUANTIZABLE_DTYPES:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{name} is {tensors[name].dtype} already: use the model's 16-bit original",
            )
