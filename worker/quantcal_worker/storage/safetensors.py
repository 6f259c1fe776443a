"""Reads and makes safetensors headers, which say where in the file each tensor's bytes are.

The library can neither read a remote file by byte range nor stream one. `tensor_stream` and
`array_file` write whole files with these headers.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from quantcal_worker.common.packing import spans
from quantcal_worker.storage.backend import ReadRange, parallel_map

ALIGNMENT = 8
DTYPE_NAMES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
"""The name of each type in torch and NumPy, in the order in which the library writes tensors."""

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.
_COMPARED_AT_ONCE = 2**26


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    """The type as safetensors spells it, such as BF16."""
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def read_header(read: ReadRange, file: str, size: int) -> dict[str, StoredTensor]:
    return parse_header(read, file, size)[0]


def parse_header(
    read: ReadRange, file: str, size: int
) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors and the metadata of a file of `size` bytes.

    Raises ValueError if the file is damaged, with a message that reads on from the file's name.
    """
    length = int.from_bytes(read(file, 0, _LENGTH_BYTES), "little") if size > _LENGTH_BYTES else 0
    data_start = _LENGTH_BYTES + length
    if not 0 < length <= _LARGEST_HEADER or data_start > size:
        raise ValueError("is not a safetensors file. If it is a Git LFS pointer, run git lfs pull")
    try:
        header = json.loads(bytes(read(file, _LENGTH_BYTES, data_start)))
        metadata = header.pop("__metadata__", None) or {}
        tensors = {
            name: StoredTensor(
                file,
                entry["dtype"],
                tuple(entry["shape"]),
                *(data_start + offset for offset in entry["data_offsets"]),
            )
            for name, entry in header.items()
        }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError("has a damaged header") from error
    if odd := [name for name, tensor in tensors.items() if not _is_sound(tensor, data_start)]:
        raise ValueError(f"has a damaged header at {odd[0]}")
    needed = max((tensor.end for tensor in tensors.values()), default=data_start)
    if needed != size:
        raise ValueError(f"has {size:,} bytes, but its header describes {needed:,}")
    return tensors, metadata


def read_headers(read: ReadRange, sizes: Mapping[str, int]) -> dict[str, StoredTensor]:
    """Returns the tensors of several files. Raises ValueError, which names the file at fault.

    Loaders take every tensor of a file whatever an index says, and the last of two with one name.
    So two such tensors must hold the same values.
    """

    def header(file: str) -> dict[str, StoredTensor]:
        try:
            return read_header(read, file, sizes[file])
        except ValueError as error:
            raise ValueError(f"{file} {error}") from error

    tensors: dict[str, StoredTensor] = {}
    for name, tensor in (item for found in parallel_map(header, sizes) for item in found.items()):
        if name in tensors and not same_values(read, tensors[name], tensor):
            raise ValueError(
                f"{tensor.file} and {tensors[name].file} hold different values of {name}"
            )
        tensors[name] = tensor
    return tensors


def same_values(read: ReadRange, first: StoredTensor, second: StoredTensor) -> bool:
    """Compares every byte, in bounded memory."""
    if (first.dtype, first.shape, first.size) != (second.dtype, second.shape, second.size):
        return False

    def piece(tensor: StoredTensor, span: range) -> bytes:
        return bytes(read(tensor.file, tensor.start + span.start, tensor.start + span.stop))

    return all(
        piece(first, span) == piece(second, span) for span in spans(first.size, _COMPARED_AT_ONCE)
    )


def _is_sound(tensor: StoredTensor, data_start: int) -> bool:
    numbers = (*tensor.shape, tensor.start - data_start, tensor.size)
    return isinstance(tensor.dtype, str) and all(type(n) is int and n >= 0 for n in numbers)


def make_header(
    tensors: Iterable[tuple[str, str, tuple[int, ...], int]], metadata: dict[str, str]
) -> bytes:
    """Returns the header for tensors in this order, each given as name, type, shape and size."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
