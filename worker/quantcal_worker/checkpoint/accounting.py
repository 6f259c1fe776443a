"""Compares a checkpoint's files with its blueprint.

Loaders cast a weight of the wrong type, and make up a missing scale or expert, all in silence.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.inventory import DTYPES
from quantcal_worker.checkpoint.stream import Entry
from quantcal_worker.source.origin import DOWNLOADS_AT_ONCE
from quantcal_worker.source.tensors import StoredTensor, read_header
from quantcal_worker.storage import Folder


def read_headers(blueprint: Blueprint, folder: Folder) -> dict[str, StoredTensor]:
    """Raises ValueError, which names the file."""
    present = folder.files()

    def header(file: str) -> dict[str, StoredTensor]:
        try:
            if file not in present:
                raise ValueError("is missing")
            return read_header(folder.read_range, file, present[file].size)
        except ValueError as error:
            raise ValueError(f"{folder.uri}/{file} {error}") from error

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        headers = list(pool.map(header, blueprint.weight_files))
    return {name: tensor for found in headers for name, tensor in found.items()}


def lacking(
    blueprint: Blueprint, written: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, str, Entry]]:
    """The file, name and form of each tensor of the shards that is not there in that form."""
    for shard in blueprint.shards:
        for name, entry in blueprint.entries(shard).items():
            found = written.get(name)
            if found is None or (DTYPES.get(found.dtype), found.shape) != entry:
                yield shard.file, name, entry
