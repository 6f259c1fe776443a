"""Reads what a module's name tells in every family: its layer, its expert and its site.

A site is a place where calibration observes the model, and its name is a key in the artifacts.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Final

from quantcal_api.schemes import ModuleKind

DRAFT: Final = "mtp/"
"""This starts the names of the draft model's sites, whose keys might repeat the main model's."""

_LAYER: Final = re.compile(r"(.*?\blayers\.(\d{1,9}))\.")
_EXPERT: Final = re.compile(r"(.*\.experts)\.(\d+)(\.\w+)")
_TOWER: Final = re.compile(
    r"(.*?\.)??((embed_)?(vision|visual|audio)[^.]*|(multi_modal_projector|connector)\b)"
)
_DECODER: Final = re.compile(
    r"^(model\.(language|text)_model|language_model\.model|backbone|gpt_neox)\."
)
_SHORT_ATTENTION: Final = re.compile(r"(\blayers\.\d+)\.attn\b")
_ATTENTION_OUTPUT: Final = re.compile(r"(.+\.(self_attn|mixer))\.o_proj\.weight")
_RENAMED_BY_VLLM: Final = {
    ".mamba.mamba.": ".mamba.",  # Falcon-H1
    ".short_conv.": ".conv.",  # LFM2
    ".feed_forward.w13": ".feed_forward.gate_up_proj",  # LFM2
}

APART_DRAFT: Final = "mtp."
"""This starts the tensors of MTP layers that are not numbered on from the model's own."""


def layer_of(name: str) -> str:
    """Returns a prefix such as `model.layers.3`, which is empty outside the layers."""
    layer = _LAYER.match(name)
    return layer[1] if layer else ""


def layer_number(name: str) -> int | None:
    layer = _LAYER.match(name)
    return int(layer[2]) if layer else None


def split_layer(name: str) -> tuple[str, int, str] | None:
    """Splits a name at its first number, as into `transformer.h.3`, 3 and `attn.c_attn`."""
    found = re.fullmatch(r"(.*?\.(\d{1,9}))\.(.+)", name)
    return (found[1], int(found[2]), found[3]) if found else None


def split_model_layer(name: str) -> tuple[int, str] | None:
    """For `model.layers.3.mlp.up_proj`, returns 3 and `mlp.up_proj`.

    Returns None outside the decoder's layers, as in a tower.
    """
    layer = split_layer(_DECODER.sub("model.", name))
    return layer[1:] if layer and layer[0] == f"model.layers.{layer[1]}" else None


def without_numbers(name: str) -> str:
    """Drops the numbers of the layer and the expert, so that tensors of one kind share a name."""
    return re.sub(r"\.\d+\.", ".", name)


def tower_of(name: str) -> str | None:
    """Returns the encoder or the projector of images or audio that a module is in, if any."""
    tower = _TOWER.match(name)
    return tower[0] if tower else None


def pattern_of(module: str) -> str:
    """Returns a name such as `mlp.experts.*.down_proj`, which other layers' modules share."""
    if tower := tower_of(module):
        return f"{tower}.*"
    parts = module.removeprefix(f"{layer_of(module)}.").split(".")
    return ".".join("*" if part.isdigit() else part for part in parts)


def kind_of(module: str) -> ModuleKind:
    if experts_of(module):
        return "experts"
    return "attention" if ".self_attn." in module else "other"


def is_attention(block: str) -> bool:
    """Tells whether a child of a layer is its attention, under any family's name for it."""
    return re.search("attn|attention", block.rpartition(".")[2]) is not None


def natural_order(name: str) -> list[str]:
    """Returns a sort key that puts layer 2 before layer 10."""
    return [part.zfill(9) if part.isdigit() else part for part in name.split(".")]


def attention_blocks(tensors: Iterable[str]) -> list[str]:
    """Returns each `L.self_attn`, which is known by its one output projection."""
    found = filter(None, map(_ATTENTION_OUTPUT.fullmatch, tensors))
    return sorted((each[1] for each in found if not tower_of(each[1])), key=natural_order)


def expert_key(layer_key: str, expert: int) -> str:
    """For `L.mlp.experts.down_proj` and 3, returns `L.mlp.experts.3.down_proj`."""
    experts, _, matmul = layer_key.rpartition(".")
    return f"{experts}.{expert}.{matmul}"


def split_expert(key: str) -> tuple[str, int] | None:
    """Reverses `expert_key`. Returns None for a key that is not one expert's."""
    found = _EXPERT.fullmatch(key)
    return (found[1] + found[3], int(found[2])) if found else None


def experts_of(module: str) -> str | None:
    """Returns `L.mlp.experts` for a module in one of the routed experts."""
    expert = split_expert(module)
    return expert[0].rpartition(".")[0] if expert else None


def whole_module(module: str) -> str:
    """Returns what an engine gives one scheme: a fused module, or all routed experts of a layer."""
    return experts_of(module) or module


def expert_number(module: str) -> int:
    return int(module.split(".")[-2])


def site_of(module: str) -> str:
    """Returns the site of a fused module's input. All experts of a layer are slots of one site."""
    expert = split_expert(module)
    return module_key(expert[0] if expert else module)


def cache_key(attention: str, side: str) -> str:
    """For `L.self_attn.attn` and `k`, returns `L.self_attn.attn.k_cache`."""
    return f"{attention}.{side}_cache"


def cache_site(attention: str, side: str) -> str:
    """Returns the site of the keys or values of `L.self_attn`, which vLLM keeps one level down."""
    return cache_key(f"{module_key(attention)}.attn", side)


@cache
def module_key(name: str) -> str:
    """Returns the one spelling of a name in a checkpoint, in the engine or in the artifacts.

    It is that of a plain causal language model. A wrapper with a tower puts its decoder under a
    prefix of its own, which may differ between its files, vLLM and transformers.
    """
    plain = _DECODER.sub("model.", name.removeprefix(DRAFT)).removeprefix("language_model.")
    plain = _SHORT_ATTENTION.sub(r"\1.self_attn", plain.replace(".mtp_block.", "."))
    for in_vllm, stored in _RENAMED_BY_VLLM.items():
        plain = plain.replace(in_vllm, stored)
    # On newer vLLM, AngelSlim's keys follow the experts into their submodule.
    return plain.replace(".experts.routed_experts.", ".experts.")


def decoder_spellings(name: str) -> tuple[str, ...]:
    """Returns a name in a wrapped decoder, and those under which transformers may hold it."""
    if name.startswith("backbone."):
        return name, _DECODER.sub("model.", name)
    if name.startswith("language_model.model."):
        return name, _DECODER.sub("model.language_model.", name)
    return (name,)
