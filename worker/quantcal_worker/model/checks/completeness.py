"""Finds the tensors that a model lacks, by their names. An engine would find out holding GPUs.

A sound model must never be refused, so only what vLLM is known to need is required.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Final

from quantcal_worker.common.errors import and_more
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import module_key, split_model_layer, without_numbers
from quantcal_worker.model.tied_head import is_tied

_Layers = dict[int, set[str]]
"""Each layer's tensors, by their names within it."""

_IN_AN_EXPERT: Final = re.compile(r"((?:\w+\.)?experts)\.\d+\.(\w+)\.weight")
_PARAMETER: Final = re.compile(
    r"(.+\.)?(([qkvo]|qkv|q_[ab]|kv_b|gate|up|gate_up|down|out)_proj|in_proj\w*|kv_a_proj_with_mqa"
    r"|\w*norm|gate|layer|conv1d)\.(weight|bias)|.+\.((expert|e_score_correction|dt)_bias|A_log)"
)
"""This pattern leaves out what a layer may or may not store, such as scales and rotary tables."""
_OF_A_SPARSE_LAYER: Final = re.compile(r"\b(experts|router|gate)\.")
_OF_ITS_OWN_CACHE: Final = ("self_attn.k_", "self_attn.v_")
_GOING_TOGETHER: Final = (
    ("k_proj", "v_proj", "q_proj"),
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
)


def why_incomplete(
    config: ModelConfig, tensors: Collection[str], unstacked: Iterable[str], indexed: Iterable[str]
) -> str | None:
    """Says what the model lacks, if anything. `indexed` are the tensors that its index lists."""
    if unstored := _unstored(config, tensors, indexed):
        return f"has no file that holds {and_more(unstored)}, which its index lists: fetch it again"
    if adapted := [name for name in tensors if re.search(r"\.(lora_[AB]|base_layer)\.", name)]:
        return (
            f"has an adapter among its weights ({and_more(adapted)}): merge it with PEFT's "
            "merge_and_unload, and use what save_pretrained then writes"
        )
    if not config.is_tested_architecture or not tensors:
        return None
    names = set(map(module_key, unstacked))
    layers = _by_layer(names)
    if not layers:
        example = min(names, key=lambda name: ("layers." not in name, name))
        return (
            f"has tensors named like {example}, and vLLM needs model.layers.0...: save the whole "
            "causal language model, unwrapped, with save_pretrained"
        )
    count = config.layers or 0
    if absent := [f"layer {n}" for n in range(count) if n not in layers]:
        return f"lacks {and_more(absent)} of the {count} that its config states: fetch it again"
    # What follows the model's own layers is an MTP draft, which may borrow tensors.
    types, by_type = dict(enumerate(config.layer_types)), defaultdict[str, _Layers](dict)
    for number in range(count):
        by_type[types.get(number, "")][number] = layers[number]
    missing = _missing_outside_layers(config, names)
    for layer_type, alike in by_type.items():
        missing += _missing_in_layers(config, layer_type, alike)
    if missing:
        return f"lacks {and_more(missing)}: fetch or save it again"
    return None


def _unstored(config: ModelConfig, names: Collection[str], indexed: Iterable[str]) -> list[str]:
    """Returns the needed tensors that the index lists and no file holds.

    A stale index may also list a tied head, a dropped draft, or names from before a change.
    """
    absent = [name for name in indexed if name not in names and name.endswith(".weight")]
    kinds = {without_numbers(name) for name in names} if absent else set()
    return sorted(
        name
        for name in absent
        if (in_layer := split_model_layer(name))
        and in_layer[0] < config.cache_sharing_layers.start
        and without_numbers(name) in kinds
        and not _is_pruned_expert(name, config)
    )


def _is_pruned_expert(name: str, config: ModelConfig) -> bool:
    found = re.search(r"\.experts\.(\d{1,9})\.", name)
    return bool(found and config.experts and int(found[1]) >= config.experts)


def _by_layer(names: Iterable[str]) -> _Layers:
    layers = defaultdict(set)
    for number, part in filter(None, map(split_model_layer, names)):
        layers[number].add(part)
    return layers


def _missing_outside_layers(config: ModelConfig, names: Collection[str]) -> list[str]:
    needed = [f"model.{name}.weight" for name in config.family.outer_weights]
    if all(name in names for name in (*needed, "lm_head.weight")):
        return []
    if not is_tied(config):
        needed.append("lm_head.weight")
    elif "lm_head.weight" in names:  # Of two tied tensors, either may be the one that was kept.
        needed.pop(0)
    return [name for name in needed if name not in names]


def _missing_in_layers(config: ModelConfig, layer_type: str, layers: _Layers) -> Iterator[str]:
    """Yields the tensors that a layer lacks, and that the other layers of its kind have."""
    sparse = {n for n, parts in layers.items() if any(map(_OF_A_SPARSE_LAYER.search, parts))}
    everywhere = config.family.required_parts(layer_type)
    in_dense_mlps, in_sparse_mlps = set[str](), set[str]()
    for number, parts in layers.items():
        for part in parts:
            if re.search(r"\bexperts\.", part) or not _PARAMETER.fullmatch(part):
                continue
            if part.startswith(f"{config.family.mlp_block}."):
                (in_sparse_mlps if number in sparse else in_dense_mlps).add(part)
            else:
                everywhere.add(part)
    experts = _expert_weights(config, set().union(*layers.values()))
    for number, parts in layers.items():
        in_mlp = in_sparse_mlps if number in sparse else in_dense_mlps
        needed = _with_partners(config, everywhere | in_mlp)
        # A stack of a layout that is not known cannot be judged.
        if number in sparse and not any(re.search(r"\bexperts\.\D", part) for part in parts):
            needed |= experts
        if number in config.cache_sharing_layers:
            needed = {part for part in needed if not part.startswith(_OF_ITS_OWN_CACHE)}
        yield from (f"model.layers.{number}.{part}" for part in sorted(needed - parts))


def _expert_weights(config: ModelConfig, parts: Iterable[str]) -> set[str]:
    modules = {found.groups() for found in map(_IN_AN_EXPERT.fullmatch, parts) if found}
    return _with_partners(
        config,
        {
            f"{block}.{n}.{leaf}.weight"
            for block, leaf in modules
            for n in range(config.experts or 0)
        },
    )


def _with_partners(config: ModelConfig, parts: set[str]) -> set[str]:
    """Adds the siblings that each projection needs.

    The last member of a group needs none, as it also stands beside MLA or a fused module.
    """
    return parts | {
        part.replace(f".{member}.", f".{partner}.")
        for group in _GOING_TOGETHER
        for member in group[:-1]
        for part in parts
        if part.endswith(f".{member}.weight")
        for partner in group
        if partner not in config.family.absent_projections
    }
