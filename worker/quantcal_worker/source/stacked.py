"""Some checkpoints stack a layer's experts in one tensor. Quantized ones hold one for each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final

from quantcal_worker.source.tensors import StoredTensor

# Each is [experts, outputs, inputs], with these modules' outputs one after the other.
_GRANITE: Final = {
    ".input_linear.weight": ("gate_proj", "up_proj"),
    ".output_linear.weight": ("down_proj",),
}
_TRANSFORMERS: Final = {
    ".experts.gate_up_proj": ("gate_proj", "up_proj"),
    ".experts.down_proj": ("down_proj",),
}

# transformers stacks experts in memory, where it also has names of its own. Other families use the
# same names for transposed or interleaved stacks, so only these are taken apart.
_PUBLISHED_NAMES: Final[dict[str, dict[str, str]]] = {
    "qwen2_moe": {},
    "qwen3_moe": {},
    "deepseek_v3": {},
    "kimi_k2": {},
    "hy_v3": {
        ".mlp.gate.weight": ".mlp.router.gate.weight",
        ".mlp.e_score_correction_bias": ".mlp.expert_bias",
        ".mlp.shared_experts.": ".mlp.shared_mlp.",
    },
    "mixtral": {
        ".mlp.": ".block_sparse_moe.",
        ".gate_proj.": ".w1.",
        ".up_proj.": ".w3.",
        ".down_proj.": ".w2.",
    },
}


def is_as_in_memory(tensors: Mapping[str, object], model_type: str) -> bool:
    stacked = any(name.endswith(tuple(_TRANSFORMERS)) for name in tensors)
    return stacked and model_type in _PUBLISHED_NAMES


def unstack(tensors: Mapping[str, StoredTensor], model_type: str) -> dict[str, StoredTensor]:
    """An expert's weight is a range of the stack's bytes, so nothing is read here."""
    if is_as_in_memory(tensors, model_type):
        return dict(piece for item in tensors.items() for piece in as_published(*item, model_type))
    return dict(piece for item in tensors.items() for piece in _pieces(*item, _GRANITE))


def as_published(
    name: str, tensor: StoredTensor, model_type: str
) -> Iterator[tuple[str, StoredTensor]]:
    """What one tensor becomes, in a source that `is_as_in_memory`."""
    for piece_name, piece in _pieces(name, tensor, _TRANSFORMERS):
        yield _renamed(piece_name, _PUBLISHED_NAMES[model_type]), piece


def _pieces(
    name: str, tensor: StoredTensor, stacks: Mapping[str, tuple[str, ...]]
) -> Iterator[tuple[str, StoredTensor]]:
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


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        name = name.replace(old, new)
    return name
