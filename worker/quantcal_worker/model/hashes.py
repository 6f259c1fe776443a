"""Hashes a model's files with SHA-256. A file is read again only if it may have changed."""

import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Final, Self

from pydantic import RootModel

from quantcal_api.base import ApiModel
from quantcal_api.spec import Storage
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.origin import FolderOrigin
from quantcal_worker.model.source import SourceModel
from quantcal_worker.storage import File, Folder, cache_root
from quantcal_worker.storage.backend import REQUESTS_AT_ONCE

_QUIET_BYTES: Final = 2**30
"""Hashing less than this is over too soon to need a progress bar."""
_SLOW_BYTES: Final = 2**33


class Stamp(ApiModel):
    """What a listing tells of a file. Any write changes at least one of these fields."""

    size: int
    version: str
    ctime: int
    inode: int

    @classmethod
    def of(cls, file: File) -> Self:
        return cls(**vars(file))


class HashedFile(ApiModel):
    stamp: Stamp
    sha256: str


Hashes = dict[str, HashedFile]


def hash_files(source: SourceModel, names: Iterable[str], stores: Iterable[Folder] = ()) -> Hashes:
    """Returns the files' hashes. Those that `stores` or the cache hold are not computed again."""
    known = known_hashes(source, stores)
    stamps = {name: Stamp.of(source.origin.files[name]) for name in names}
    if unknown := {name: stamp for name, stamp in stamps.items() if name not in known}:
        known |= _hash(source, unknown)
        with suppress(StageError):  # A cache may be read-only.
            store_hashes(source, known, _cache(source))
    return {name: known[name] for name in stamps}


def known_hashes(source: SourceModel, stores: Iterable[Folder]) -> Hashes:
    known: Hashes = {}
    for folder in (*stores, _cache(source)):
        with suppress(StageError):
            known |= _stored_hashes(source, folder)
    return known


def is_slow_to_hash(source: SourceModel, store: Folder) -> bool:
    """Tells whether gigabytes of weights would have to be read. The Hub states their hashes."""
    known = known_hashes(source, [store])
    unknown = sum(file.size for name, file in source.weight_files.items() if name not in known)
    return isinstance(source.origin, FolderOrigin) and unknown > _SLOW_BYTES


def store_hashes(source: SourceModel, hashes: Hashes, folder: Folder) -> None:
    folder.write(_file_name(source), RootModel[Hashes](hashes).model_dump_json().encode())


def _cache(source: SourceModel) -> Folder:
    return Folder.open(str((source.shared_cache or cache_root()) / "hashes"), Storage())


def _stored_hashes(source: SourceModel, folder: Folder) -> Hashes:
    stored, files = folder.read_model(_file_name(source), RootModel[Hashes]), source.origin.files
    return {
        name: hashed
        for name, hashed in (stored.root if stored else {}).items()
        if name in files and hashed.stamp == Stamp.of(files[name])
    }


def _file_name(source: SourceModel) -> str:
    return f"{digest(source.uri)[:32]}.json"


def _hash(source: SourceModel, stamps: Mapping[str, Stamp]) -> Hashes:
    _await_next_tick(max(stamp.ctime for stamp in stamps.values()))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        names = {pool.submit(source.origin.sha256, name): name for name in stamps}
        try:
            if sum(stamp.size for stamp in stamps.values()) > _QUIET_BYTES:
                with progress.track("Identifying the model, files", len(names)) as advance:
                    for _ in as_completed(names):
                        advance(1)
            return {
                name: HashedFile(stamp=stamps[name], sha256=future.result())
                for future, name in names.items()
            }
        finally:
            pool.shutdown(cancel_futures=True)


def _await_next_tick(ctime: int) -> None:
    """Waits for the file system's coarse clock, since a write in the same tick keeps the ctime."""
    tick = 2 if ctime % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0, ctime / 1e9 + tick - time.time())))
