"""The base class of model families, with the defaults that most decoders share."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Final, NamedTuple

from quantcal_worker.model.names import experts_of, layer_of, tower_of
from quantcal_worker.storage.safetensors import StoredTensor

Stacks = Mapping[str, tuple[str, ...]]
"""By the end of a stacked tensor's name, the modules whose rows follow each other in it. Its shape
is [experts, outputs, inputs]."""

_IN_MEMORY_STACKS: Final[Stacks] = {
    ".experts.gate_up_proj": ("gate_proj", "up_proj"),
    ".experts.down_proj": ("down_proj",),
}
_ROUTING: Final = re.compile(r"\.(gate|router|shared_expert_gate|indexer)(\.|$)")
"""These modules choose experts or tokens, and a small error would change the choice."""


class SmoothingRules(NamedTuple):
    """Which linear modules of a layer read which tensor. Patterns match names within the layer."""

    norm_readers: Mapping[str, str]
    """The modules that read each norm. A norm that scales by 1 + weight must not be listed."""
    others: str
    """The modules that are known to read no norm. An unknown one rules out both norms."""
    up_projections: Mapping[str, str]
    """For each name of a down projection, the sibling whose outputs it is linear in."""
    router: str = r"(mlp|block_sparse_moe)\.(gate|router\.gate|router\.layer)"
    """A router reads `router_norm`, and stays unquantized."""
    router_norm: str = "post_attention_layernorm"


class Family:
    architecture: ClassVar[str | None] = None
    """The class that tests have run. Its config and tensor names are checked without vLLM."""
    derives_head_dim: ClassVar[bool] = False
    """Whether a config without `head_dim` means the hidden size over the heads."""
    mlp_block: ClassVar[str] = "mlp"
    """The child of a layer that holds its MLP, or its router and its experts."""
    router_module: ClassVar[str] = "gate"
    """The router's name within `mlp_block`."""
    expert_width_keys: ClassVar[tuple[str, ...]] = ("moe_intermediate_size",)
    """The config keys that may state an expert's width. The first that is there counts."""
    shared_experts: ClassVar[Mapping[str, str]] = {}
    """The shared experts' name within `mlp_block`, and the config key that counts them."""
    smoothing: ClassVar[SmoothingRules | None] = None
    """A family has rules only if a test shows that they leave its logits unchanged."""
    fused_modules: ClassVar[Mapping[tuple[str, ...], str]] = {
        ("q_proj", "k_proj", "v_proj"): "qkv_proj",
        ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
        ("gate_proj", "up_proj"): "gate_up_proj",
        ("w1", "w3"): "gate_up_proj",
        ("in_proj_b", "in_proj_a"): "in_proj_ba",
    }
    """What vLLM calls each set of siblings that it runs as one module."""
    never_quantized: ClassVar[tuple[str, ...]] = (
        # The head's error would go straight into the logits.
        "lm_head",
        # vLLM loads these parts of an MTP layer as plain modules.
        *("eh_proj", "shared_head.head"),
        # vLLM turns this part of MLA back into floats at load, through its input scale.
        "kv_b_proj",
    )
    calls_per_token: ClassVar[Mapping[str, int]] = {}
    """The modules that run more than once for each token, by the end of their names."""
    published_stacks: ClassVar[Stacks] = {}
    """The stacks of experts in the family's published checkpoints."""
    in_memory_renames: ClassVar[Mapping[str, str] | None] = None
    """transformers stacks experts in memory, where it may also have names of its own. These
    replacements give the published names. Some families stack experts transposed or interleaved
    under the same names, so with None such stacks are not taken apart."""

    def is_quantizable(self, module: str) -> bool:
        return bool(layer_of(module)) and not self.stays_unquantized(module)

    def stays_unquantized(self, module: str) -> bool:
        """Tells whether a module keeps its 16 bits for what it is, wherever it is."""
        is_listed = f".{module}".endswith(tuple(f".{end}" for end in self.never_quantized))
        return is_listed or bool(_ROUTING.search(module) or tower_of(module))

    def fused_name(self, module: str, modules: Collection[str]) -> str:
        """Returns the module that vLLM runs this one in, which is also its key in the artifacts."""
        parent, _, leaf = module.rpartition(".")
        for members, fused in self.fused_modules.items():
            if leaf in members and all(f"{parent}.{member}" in modules for member in members):
                return f"{parent}.{fused}"
        return f"{parent}.down_proj" if leaf == "w2" and experts_of(module) else module

    def engine_name(self, fused: str) -> str:
        """Returns the name that vLLM looks for in an ignore list. A layer's experts share one."""
        return experts_of(fused) or fused

    def unused_tensors(self, cache_sharing_layers: Iterable[int]) -> tuple[str, ...]:
        """Returns the ends of the names of tensors for which engines build no module."""
        parts = ("k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight")
        layers = (f"model.layers.{layer}.self_attn" for layer in cache_sharing_layers)
        # Old checkpoints also store a buffer that is -inf in float16.
        return (*(f"{layer}.{part}" for layer in layers for part in parts), ".masked_bias")

    def is_saved_from_memory(self, names: Iterable[str]) -> bool:
        """Tells whether a source was saved with its experts stacked as transformers holds them."""
        is_stacked = any(name.endswith(tuple(_IN_MEMORY_STACKS)) for name in names)
        return is_stacked and self.in_memory_renames is not None

    def unstack(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Gives each expert a tensor of its own, as a range of its stack's bytes."""
        if self.is_saved_from_memory(tensors):
            return dict(piece for item in tensors.items() for piece in self.as_published(*item))
        stacks = self.published_stacks
        return dict(piece for item in tensors.items() for piece in _split(*item, stacks))

    def as_published(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        """Yields what one tensor becomes, in a source that `is_saved_from_memory`."""
        for published, piece in _split(name, tensor, _IN_MEMORY_STACKS):
            for old, new in (self.in_memory_renames or {}).items():
                published = published.replace(old, new)
            yield published, piece


def _split(name: str, tensor: StoredTensor, stacks: Stacks) -> Iterator[tuple[str, StoredTensor]]:
    suffix = next((suffix for suffix in stacks if name.endswith(suffix)), None)
    if suffix is None or len(tensor.shape) != 3 or not tensor.size:
        yield name, tensor
        return
    block, members = name.removesuffix(suffix), stacks[suffix]
    experts, outputs, inputs = tensor.shape
    shape, size = (outputs // len(members), inputs), tensor.size // experts // len(members)
    for number in range(experts * len(members)):
        expert, member = divmod(number, len(members))
        start = tensor.start + number * size
        piece = replace(tensor, shape=shape, start=start, end=start + size)
        yield f"{block}.experts.{expert}.{members[member]}.weight", piece
