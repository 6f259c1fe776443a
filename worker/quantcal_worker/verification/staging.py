"""An unpublished checkpoint as a folder on this machine that vLLM can load."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from quantcal_worker import disk
from quantcal_worker.checkpoint.formats.base import Document
from quantcal_worker.checkpoint.publishing import ModelFolder, as_json
from quantcal_worker.source.config import CONFIG
from quantcal_worker.source.origin import DOWNLOADS_AT_ONCE
from quantcal_worker.storage import cache_root


def stage(model: ModelFolder, key: str, documents: dict[str, Document]) -> Path:
    """Its files are linked if they are on a disk, and otherwise fetched once. `documents` are
    added. The path is the same on every node."""
    folder, staged = model.destination.folder, _path(key)

    def bring(name: str) -> None:
        if (target := staged / name).exists():
            return
        if folder.path:
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # Nodes may share this disk.
                target.symlink_to(folder.path / name)
        else:
            disk.write(target, map(memoryview, folder.stream(name)))

    with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(bring, set(model.claim.files) - {CONFIG}))
    for name, document in documents.items():
        disk.write(staged / name, [memoryview(as_json(document))])
    return staged


def unstage(key: str) -> None:
    shutil.rmtree(_path(key), ignore_errors=True)


def _path(key: str) -> Path:
    return cache_root() / "checkpoints" / key
