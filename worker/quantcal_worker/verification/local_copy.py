"""Lays an unpublished checkpoint out as a folder on this machine that vLLM can load."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.model_folder import as_json
from quantcal_worker.model.config import CONFIG
from quantcal_worker.quantization.formats.base import Document
from quantcal_worker.storage import Folder, atomic_files
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.storage.mounts import checkpoint_copy
from quantcal_worker.workspace.damage import DamagedWorkError


def copy_checkpoint(
    folder: Folder, key: str, hashes: Mapping[str, str], documents: dict[str, Document]
) -> Path:
    """Returns a path that is the same on every node, and that also holds `documents`.

    Files on a disk are linked. Others are fetched once, and checked against their `hashes`.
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
        target = local / name
        if folder.path:
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Nodes may share this disk.
                target.symlink_to(folder.path / name)
        elif not target.exists():
            atomic_files.write(target, checked(name))

    parallel_map(link_or_fetch, hashes.keys() - {CONFIG})
    for name, document in documents.items():
        atomic_files.write(local / name, [memoryview(as_json(document))])
    return local
