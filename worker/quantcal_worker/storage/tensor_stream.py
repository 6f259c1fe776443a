"""Writes torch tensors as a stream of safetensors bytes, without holding the whole file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Final, NamedTuple

import torch

from quantcal_worker.storage.safetensors import ALIGNMENT, DTYPE_NAMES, make_header

DTYPES: Final[dict[str, torch.dtype]] = {
    stored: getattr(torch, name)
    for stored, name in DTYPE_NAMES.items()
    if stored not in ("U16", "U32", "U64")
}
"""The types that a model's tensors may have. Wide unsigned integers only hold packed weights."""
_NAMES: Final = {dtype: name for name, dtype in DTYPES.items()}
_FETCHED_AT_ONCE: Final = 2**24
"""The bytes to copy from a GPU at once. A tensor stays there until it is written."""


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


NamedTensor = tuple[str, torch.Tensor]
"""A tensor, or the next rows of one, under its name."""


def as_safetensors(
    entries: Mapping[str, TensorMeta], pieces: Iterable[NamedTensor]
) -> Iterator[memoryview]:
    """Yields the file's bytes. `pieces` must come in the order of `entries`."""
    # Readers need each tensor aligned, and the format allows no gaps. So the few whose size would
    # misalign the rest are held back, and go last with the widest type first.
    unaligned = [name for name, entry in entries.items() if entry.size % ALIGNMENT]
    unaligned.sort(key=lambda name: -entries[name].dtype.itemsize)
    held: dict[str, list[memoryview]] = {name: [] for name in unaligned}
    yield _header(
        {name: entries[name] for name in (*(n for n in entries if n not in held), *unaligned)}
    )

    due = ((name, entry.size) for name, entry in entries.items() if entry.size)
    expected, left = "", 0
    for name, tensor in pieces:
        if not tensor.numel():
            continue
        if not left:
            expected, left = next(due)
        content = tensor.contiguous().view(-1).view(torch.uint8)
        left -= len(content)
        if name != expected or left < 0 or tensor.dtype != entries[name].dtype:
            raise RuntimeError(f"{name} is not what the file's header promised")
        parts = (_on_host(part) for part in content.split(_FETCHED_AT_ONCE))
        if name in held:
            held[name].extend(parts)
        else:
            yield from parts
    if left or next(due, None):
        raise RuntimeError(f"the file's tensors ended early, at {expected}")
    for contents in held.values():
        yield from contents


def _on_host(content: torch.Tensor) -> memoryview:
    if content.is_cuda:
        # Pinned memory is used again, and so is several times as fast as fresh pages are.
        content = torch.empty_like(content, device="cpu", pin_memory=True).copy_(content)
    return content.numpy().data


def _header(entries: Mapping[str, TensorMeta]) -> memoryview:
    tensors = ((name, _NAMES[each.dtype], each.shape, each.size) for name, each in entries.items())
    return memoryview(make_header(tensors, {"format": "pt"}))
