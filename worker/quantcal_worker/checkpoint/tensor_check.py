"""Compares a checkpoint's files with its layout.

Loaders cast a weight of the wrong type, and make up a missing scale or expert, all in silence.
"""

from collections.abc import Iterator, Mapping

from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.storage.safetensors import StoredTensor, read_headers
from quantcal_worker.storage.tensor_stream import DTYPES, TensorMeta


def written_tensors(model: ModelFolder) -> dict[str, StoredTensor]:
    """Reads the headers of the checkpoint's files. Raises a ValueError that names a bad file."""
    folder, present = model.folder, model.folder.files()
    files = [name for name in model.require_lock().files if name.endswith(".safetensors")]
    try:
        if missing := [file for file in files if file not in present]:
            raise ValueError(f"{missing[0]} is missing")
        return read_headers(folder.read_range, {file: present[file].size for file in files})
    except ValueError as error:
        raise ValueError(f"{folder.uri}/{error}") from error


def lacking(
    layout: Layout, written: Mapping[str, StoredTensor]
) -> Iterator[tuple[str, str, TensorMeta]]:
    """Yields each tensor that is missing or has another type or shape, with its file and name."""
    for shard in layout.shards:
        for name, entry in layout.tensors(shard).items():
            found = written.get(name)
            if found is None or (DTYPES.get(found.dtype), found.shape) != entry:
                yield shard.file, name, entry
