"""Packs NumPy arrays into a safetensors file with one copy, and unpacks them with none.

The bytes are the same as the library's. But the library holds the GIL while it copies, for about
half a second per 200 MB, and a rank stores each result while it feeds the GPU the next unit.
"""

import io
import zlib
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantcal_worker.storage.backend import ReadRange
from quantcal_worker.storage.safetensors import DTYPE_NAMES, StoredTensor, make_header, parse_header

Array = NDArray[Any]

_STORED_DTYPES = {name: stored for stored, name in DTYPE_NAMES.items()}
_ORDER = {name: place for place, name in enumerate(_STORED_DTYPES)}
_CHECKSUM = "crc32"


def pack(arrays: Mapping[str, Array], metadata: dict[str, str], *, checksum: bool = False) -> bytes:
    ordered = sorted(arrays.items(), key=lambda item: (_ORDER[item[1].dtype.name], item[0]))
    entries = (
        (name, _STORED_DTYPES[each.dtype.name], each.shape, each.nbytes) for name, each in ordered
    )
    data = [array.ravel().view(np.uint8) for _, array in ordered]
    if checksum:
        metadata = metadata | {_CHECKSUM: _crc32(each.data for each in data)}
    return _join([np.frombuffer(make_header(entries, metadata), np.uint8), *data])


def unpack(content: bytes) -> tuple[dict[str, Array], dict[str, str]]:
    """Returns read-only views of `content`, and its metadata. Raises ValueError on damage."""

    def read(_: str, start: int, end: int) -> memoryview:
        return memoryview(content)[start:end]

    tensors, metadata = parse_header(read, "", len(content))
    data = read("", min(tensor.start for tensor in tensors.values()), len(content))
    if _CHECKSUM in metadata and metadata.pop(_CHECKSUM) != _crc32([data]):
        raise ValueError("has a wrong checksum")
    return {name: read_array(read, tensor) for name, tensor in tensors.items()}, metadata


def read_array(read: ReadRange, tensor: StoredTensor) -> Array:
    data = read(tensor.file, tensor.start, tensor.end)
    return np.frombuffer(data, DTYPE_NAMES[tensor.dtype]).reshape(tensor.shape)


def _crc32(pieces: Iterable[memoryview]) -> str:
    return str(reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0))


def _join(pieces: list[NDArray[np.uint8]]) -> bytes:
    """NumPy releases the GIL, unlike `bytes.join`. BytesIO then gives up its buffer uncopied."""
    content = io.BytesIO(bytes(sum(map(len, pieces))))
    np.concatenate(pieces, out=np.frombuffer(content.getbuffer(), np.uint8))
    return content.getvalue()
