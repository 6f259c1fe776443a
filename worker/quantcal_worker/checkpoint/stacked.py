"""Some checkpoints stack a layer's experts in one tensor. Quantized ones hold one for each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.modules import is_quantizable
from quantcal_worker.errors import StageError
from quantcal_worker.source.tensors import StoredTensor

# Each is [experts, outputs, inputs], with these modules' outputs one after the other.
_STACKS = {
    ".input_linear.weight": ("gate_proj", "up_proj"),
    ".output_linear.weight": ("down_proj",),
}


def unstack(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """An expert's weight is a range of the stack's bytes, so nothing is read here."""
    return dict(piece for name, tensor in tensors.items() for piece in _pieces(name, tensor))


def _pieces(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    suffix = next((suffix for suffix in _STACKS if name.endswith(suffix)), None)
    if len(tensor.shape) == 3 and suffix:
        block, members = name.removesuffix(suffix), _STACKS[suffix]
        experts, outputs, inputs = tensor.shape
        shape, size = (outputs // len(members), inputs), tensor.size // experts // len(members)
        for number in range(experts * len(members)):
            expert, member = divmod(number, len(members))
            start = tensor.start + number * size
            piece = replace(tensor, shape=shape, start=start, end=start + size)
            yield f"{block}.experts.{expert}.{members[member]}.weight", piece
    elif len(tensor.shape) == 3 and ".experts." in name and is_quantizable(name):
        # A loader would cast these to FP8 as they are, with no scale and no complaint.
        raise StageError(
            Cause.INVALID_MODEL,
            f"cannot quantize the stacked experts in {name}: save the model with one tensor for "
            "each expert, as transformers' save_pretrained does by default",
        )
    else:
        yield name, tensor
