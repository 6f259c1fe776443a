"""Reads the values of the source's tensors, under the names that the checkpoint gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final, Self

import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import tower_of
from quantcal_worker.model.origin import ByteRange, Origin
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.stacks import BLOCK_SCALE, ExpertSlice
from quantcal_worker.model.tied_head import EMBEDDING, HEAD, head_is_the_embedding, tied_pair
from quantcal_worker.storage.backend import ReadRange
from quantcal_worker.storage.safetensors import StoredTensor
from quantcal_worker.storage.tensor_stream import DTYPES

_SOURCE_KV_SCALES: Final = (".k_scale", ".v_scale")
"""An FP8 source's own KV scales are dropped, since a loader might prefer them to the new ones."""


@dataclass(frozen=True)
class WeightReader:
    tensors: Mapping[str, StoredTensor]
    block_scales: Mapping[str, StoredTensor]
    """A block-FP8 source's scales, by their weight's name. They are not among `tensors`."""
    block: tuple[int, int]
    model_dtype: torch.dtype
    """The type that engines run the model in, which is bfloat16 for a float32 source."""
    read: ReadRange
    tied_head_bytes: int = 0
    """The size of a stored copy of the embedding, which is not among `tensors`."""

    @classmethod
    def of(cls, source: SourceModel) -> Self:
        tensors = source.unstacked
        settings = source.config.quantization or {}
        scales = {
            n.removesuffix(BLOCK_SCALE): t for n, t in tensors.items() if n.endswith(BLOCK_SCALE)
        }
        dropped = (BLOCK_SCALE, *_SOURCE_KV_SCALES) if settings else ()
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(dropped)}
        unused = source.config.family.unused_tensors(source.config.cache_sharing_layers)
        tensors = {n: t for n, t in tensors.items() if not n.endswith(unused) or tower_of(n)}
        # `prepare` has checked that a tied head equals the embedding.
        pair = tied_pair(source.config, tensors)
        tied_head_bytes = tensors.pop(pair[0]).size if pair else 0
        if head_is_the_embedding(source.config, tensors):
            tensors[EMBEDDING] = tensors.pop(HEAD)
        rows, columns = settings.get("weight_block_size") or (1, 1)
        stated = source.config.dtype
        half = stated == "float16" if stated else any(t.dtype == "F16" for t in tensors.values())
        dtype = torch.float16 if half else torch.bfloat16
        reader = cls(tensors, scales, (rows, columns), dtype, source.origin.read, tied_head_bytes)
        for name in tensors:
            if problem := reader._problem(name):
                raise StageError(
                    Cause.INVALID_MODEL, f"cannot quantize {source.uri}: {name} {problem}"
                )
        return reader

    def in_batches(self, origin: Origin, batches: Iterable[Iterable[str]]) -> Self:
        """Returns a reader that knows which tensors are read together, to fetch them at once."""

        def ranges(names: Iterable[str]) -> list[ByteRange]:
            stored = (each for n in names for each in (self.tensors[n], self.block_scales.get(n)))
            # The members of a transposed stack share their ranges.
            return list(dict.fromkeys(ByteRange(t.file, t.start, t.end) for t in stored if t))

        return replace(self, read=origin.batch_reader(map(ranges, batches)))

    def keeping_last_read(self) -> Self:
        """Returns a reader for one fused module, which reads a transposed expert only once."""
        return replace(self, read=lru_cache(1)(self.read))

    def dtype_of(self, name: str) -> torch.dtype:
        """Returns the type of a tensor's values, after any block scales are applied."""
        return self.model_dtype if name in self.block_scales else DTYPES[self.tensors[name].dtype]

    def loaded_bytes(self, name: str) -> int:
        return self.tensors[name].size * (
            torch.float32.itemsize if name in self.block_scales else 1
        )

    def load(self, name: str, rows: range | None = None) -> torch.Tensor:
        """Loads a tensor or some of its rows as stored, or in float32 if it is block-FP8."""
        stored = self.tensors[name]
        values = read_tensor(self.read, stored, rows)
        if name not in self.block_scales:
            return values
        positions = torch.tensor(rows or range(stored.shape[0]))
        scales = read_tensor(self.read, self.block_scales[name]).float()[positions // self.block[0]]
        return values.float() * scales.repeat_interleave(self.block[1], 1)[:, : stored.shape[1]]

    def _problem(self, name: str) -> str | None:
        tensor = self.tensors[name]
        unread = {tensor.dtype, self.block_scales.get(name, tensor).dtype} - DTYPES.keys()
        if unread or name.endswith((".weight_packed", ".qweight")):
            return "is quantized already. Use the model's 16-bit or block-FP8 original"
        if name in self.block_scales:
            is_fused = isinstance(tensor, ExpertSlice) and tensor.parts > 1
            if is_fused and tensor.shape[0] % self.block[0]:
                return "shares a block's scale with its neighbour in a stack: use the 16-bit model"
            blocks = tuple(-(-n // size) for n, size in zip(tensor.shape, self.block, strict=False))
            if self.block_scales[name].shape != blocks:
                return f"should have {blocks} block scales, not {self.block_scales[name].shape}"
        elif tensor.dtype == "F8_E4M3":
            return "is FP8 and has no weight_scale_inv"
        return None


def read_tensor(read: ReadRange, stored: StoredTensor, rows: range | None = None) -> torch.Tensor:
    """Reads a tensor or some of its rows, in the type in which it is stored."""
    start, end, shape, dtype = stored.start, stored.end, stored.shape, DTYPES[stored.dtype]
    if isinstance(stored, ExpertSlice) and stored.is_transposed:
        expert = torch.frombuffer(read(stored.file, start, end), dtype=dtype)
        module = expert.view(shape[1], stored.parts, shape[0])[:, stored.part].T
        return (module[rows.start : rows.stop] if rows else module).contiguous()
    if rows:
        row = stored.size // shape[0]
        start, end = start + rows.start * row, start + rows.stop * row
        shape = (len(rows), *shape[1:])
    if start == end:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(read(stored.file, start, end), dtype=dtype).reshape(shape)
