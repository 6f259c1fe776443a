"""Some checkpoints stack a layer's experts in one tensor. Quantized ones hold one for each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final

from quantcal_worker.source.families import family_of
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


def is_as_in_memory(tensors: Mapping[str, object], model_type: str) -> bool:
    stacked = any(name.endswith(tuple(_TRANSFORMERS)) for name in tensors)
    return stacked and family_of(model_type).published_names is not None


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
        yield _renamed(piece_name, family_of(model_type).published_names or {}), piece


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
