"""Reads and writes files in an object store, in requests of a bounded size."""

import math
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from obstore import exceptions

from quantcal_api.outcome import Cause
from quantcal_worker.common.packing import spans
from quantcal_worker.storage import backend
from quantcal_worker.storage.backend import File, is_hidden_folder
from quantcal_worker.storage.connection import Connection, Store
from quantcal_worker.storage.failures import diagnose, is_missing_file

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_CREATE_ATTEMPTS = 5
_PARTS_AT_ONCE = 4
_LARGEST_S3_COPY = 5 * 10**9


class Bucket:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # obstore's own limit is 30 s for a whole request, which a slow line can never meet.
        self._store = connection.client(read_timeout="30s", timeout="10m")
        connection.check_certificate()

    @cached_property
    def _uploader(self) -> Store:
        """Uploads have no read timeout, because no answer comes until an upload ends."""
        return self.connection.client(timeout="100s")

    @cached_property
    def _copier(self) -> Store:
        return self.connection.client(timeout="10m")

    def files(self, prefix: str, *, recursive: bool) -> dict[str, File]:
        found = self._list(prefix, recursive)
        start = f"{prefix}/" if prefix else ""
        entries = {e["path"].removeprefix(start): e for e in found if e["path"] != prefix}
        folders = {str(parent) for name in entries for parent in PurePosixPath(name).parents}
        return {
            name: File(entry["size"], entry["e_tag"] or entry["last_modified"].isoformat())
            for name, entry in entries.items()
            if not any(map(is_hidden_folder, name.split("/")[:-1]))
            # Consoles mark a folder with an empty `NAME/`, which obstore lists as `NAME`.
            and (entry["size"] or not recursive or (name not in folders and self._exists(entry)))
        }

    def read_range(self, key: str, start: int, end: int) -> memoryview:
        content = memoryview(bytearray(end - start))
        for span in spans(end - start, backend.REQUEST_BYTES):
            piece = self._store.get_range(key, start=start + span.start, length=len(span))
            if len(piece) < len(span):
                raise OSError(f"it ends before byte {end:,}")
            content[span.start : span.stop] = memoryview(piece)
        return content

    def stream(self, key: str) -> Iterator[bytes]:
        head = self._store.head(key)
        if 0 < head["size"] <= backend.REQUEST_BYTES:
            # One request gives one whole version, even of a lock that another pod is replacing.
            yield bytes(self._store.get(key).bytes())
            return
        version = head["e_tag"] or "*"
        for span in spans(head["size"], backend.REQUEST_BYTES):
            options: GetOptions = {"range": (span.start, span.stop), "if_match": version}
            yield bytes(self._store.get(key, options=options).bytes())

    def write(self, key: str, content: bytes) -> None:
        self._put(key, content)

    def write_stream(self, key: str, parts: Iterator[memoryview]) -> None:
        # obstore asks for each part inside its runtime, where a further request would panic.
        with ThreadPoolExecutor(1) as outside:
            self._put(key, iter(lambda: outside.submit(next, parts, None).result(), None))

    def create(self, key: str, content: bytes) -> bytes:
        deadline = time.monotonic() + (self.connection.retry_seconds or math.inf)
        for attempt in range(1, _CREATE_ATTEMPTS):
            try:
                return self._create(key, content)
            except (exceptions.GenericError, FileNotFoundError) as error:
                # obstore leaves this retry to us, because a create is not idempotent. And S3
                # refuses one while a rival's is under way, when there is nothing to read yet.
                if time.monotonic() > deadline or not (is_missing_file(error) or _is_fault(error)):
                    raise
                time.sleep(attempt / 5)
        return self._create(key, content)

    def delete(self, key: str) -> None:
        self._store.delete(key)

    def move(self, key: str, target: str) -> bool:
        size = self._store.head(key)["size"]
        if self.connection.address.service == "s3" and size > _LARGEST_S3_COPY:
            return False
        self._copier.copy(key, target)
        # Azure may answer before its copy is whole.
        if self._store.head(target)["size"] != size:
            raise OSError(f"its copy to {target} has not finished")
        self.delete(key)
        return True

    def check_writable(self, prefix: str) -> None:
        probe = f"{prefix}/.quantcal-probe-{secrets.token_hex(4)}".lstrip("/")
        self.write(probe, b"")
        self.delete(probe)

    def _list(self, prefix: str, recursive: bool) -> list["ObjectMeta"]:
        if recursive:
            return list(self._store.list(prefix).collect())
        return list(self._store.list_with_delimiter(prefix)["objects"])

    def _exists(self, entry: "ObjectMeta") -> bool:
        try:
            self._store.head(entry["path"])
        except FileNotFoundError:
            return False
        return True

    def _put(self, key: str, content: bytes | Iterator[memoryview]) -> None:
        size = backend.REQUEST_BYTES
        self._uploader.put(key, content, chunk_size=size, max_concurrency=_PARTS_AT_ONCE)

    def _create(self, key: str, content: bytes) -> bytes:
        try:
            self._uploader.put(key, content, mode="create")
        except exceptions.AlreadyExistsError:
            return b"".join(self.stream(key))
        return content


def _is_fault(error: Exception) -> bool:
    return diagnose(error, None, anonymous=False)[0] is Cause.STORAGE_FAULT
