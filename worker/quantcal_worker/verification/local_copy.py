"""Checks an unpublished checkpoint's files against their hashes, and lays them out for vLLM."""

import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.model_folder import as_json
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.model.arriving import ArrivingModel, arriving_model
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.weight_files import top_level_safetensors
from quantcal_worker.quantization.formats.base import Document
from quantcal_worker.storage import Folder, atomic_files
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.storage.mounts import checkpoint_copy


def copy_checkpoint(
    folder: Folder, key: str, hashes: Mapping[str, str], documents: Mapping[str, Document | None]
) -> AbstractContextManager[ArrivingModel]:
    """The copy has the same path on every node, and also holds `documents`. None removes a file.

    A file appears in it only once it has been checked against its hash. One on a disk is linked.
    """
    local = checkpoint_copy(key)

    def checked(name: str) -> Iterator[memoryview]:
        total = hashlib.sha256()
        for piece in folder.stream(name):
            total.update(piece)
            yield memoryview(piece)
        if total.hexdigest() != hashes[name]:
            raise DamagedWorkError(Cause.STORAGE_FAULT, f"{folder.uri}/{name} arrived damaged")

    def link_or_fetch(name: str) -> None:
        if (target := local / name).exists():
            return
        if not folder.path:
            atomic_files.write(target, checked(name))
            return
        deque(checked(name), maxlen=0)
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):  # Nodes may share this disk.
            target.symlink_to(folder.path / name)

    weights = set(top_level_safetensors(hashes))
    parallel_map(link_or_fetch, hashes.keys() - weights - {CONFIG})
    for name, document in documents.items():
        if document is None:
            (local / name).unlink(missing_ok=True)
        else:
            atomic_files.write(local / name, [memoryview(as_json(document))])
    return arriving_model(local, weights, link_or_fetch)
