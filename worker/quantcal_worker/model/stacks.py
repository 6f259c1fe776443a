"""Takes apart the tensors that hold all experts of a layer, by their headers alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from quantcal_worker.storage.safetensors import StoredTensor

Stacks = Mapping[str, tuple[str, ...]]
"""By the end of a stack's name, the modules whose outputs follow each other in it."""

BLOCK_SCALE: Final = "_scale_inv"
"""This follows a block-FP8 tensor's name in the name of its scales."""

_GATE_UP: Final = ".experts.gate_up_proj"
_DOWN: Final = ".experts.down_proj"
TRANSFORMERS_STACKS: Final[Stacks] = {
    _GATE_UP: ("gate_proj", "up_proj"),
    ".experts.up_proj": ("up_proj",),
    _DOWN: ("down_proj",),
}


@dataclass(frozen=True)
class ExpertSlice(StoredTensor):
    """One module of one expert within a stack. Its shape is [outputs, inputs]."""

    part: int
    parts: int
    """The number of modules in the stack, of which this one has the place `part`."""
    is_transposed: bool
    """Whether the stack is [experts, inputs, outputs]. The range of bytes then covers the expert's
    whole matrix, in which this module has some of the columns."""

    @property
    def size(self) -> int:
        return (self.end - self.start) // (self.parts if self.is_transposed else 1)


def split_stacks(tensors: Mapping[str, StoredTensor], stacks: Stacks) -> dict[str, StoredTensor]:
    """Replaces each stack, and the stack of its block scales, by one tensor for each module."""
    split: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        stack = name.removesuffix(BLOCK_SCALE)
        end = next((end for end in stacks if stack.endswith(end)), None)
        if end is None or len(tensor.shape) != 3 or not tensor.size:
            split[name] = tensor
            continue
        block, members, suffix = stack.removesuffix(end), stacks[end], name.removeprefix(stack)
        for expert, piece in _slices(tensor, len(members), _is_transposed(tensors, block)):
            split[f"{block}.experts.{expert}.{members[piece.part]}.weight{suffix}"] = piece
    return split


def _is_transposed(tensors: Mapping[str, StoredTensor], block: str) -> bool:
    """Qwen3-VL has been saved both ways. One stack may be square, but the pair leaves no doubt."""
    gate_up, down = tensors.get(block + _GATE_UP), tensors.get(block + _DOWN)
    if not (gate_up and down and len(down.shape) == 3):
        return False
    _, width, hidden = down.shape
    return gate_up.shape[1:] == (hidden, 2 * width)


def _slices(
    stack: StoredTensor, parts: int, is_transposed: bool
) -> Iterator[tuple[int, ExpertSlice]]:
    experts, outputs, inputs = stack.shape
    if is_transposed:
        outputs, inputs = inputs, outputs
    shape, whole = (outputs // parts, inputs), stack.size // experts
    step, size = (0, whole) if is_transposed else (whole // parts, whole // parts)
    for expert in range(experts):
        for part in range(parts):
            start = stack.start + expert * whole + part * step
            where = (stack.file, stack.dtype, shape, start, start + size)
            yield expert, ExpertSlice(*where, part, parts, is_transposed)
