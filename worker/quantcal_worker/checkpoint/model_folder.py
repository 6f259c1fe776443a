"""Writes a checkpoint's files for as long as the run holds the lock, and records their hashes.

A writer leaves a receipt in work/ just before each file appears. The last writer gathers the
receipts into the lock, where verification finds them. Writing config.json publishes the folder.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Final, Self

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause
from quantcal_worker.common.digests import digest, digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.lookahead import made_ahead, map_ahead
from quantcal_worker.model.config import CARD, CONFIG
from quantcal_worker.model.source import INDEX
from quantcal_worker.plan.types import RunId
from quantcal_worker.quantization.formats.base import Document
from quantcal_worker.quantization.layout import PUBLISHED_LAST, Layout
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.output_dir import OutputDir, OutputLock

_PIECES_AHEAD: Final = 4


class _Receipt(ApiModel):
    size: int
    sha256: str


def as_json(document: Document) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()


@dataclass(frozen=True)
class ModelFolder:
    layout: Layout
    output_dir: OutputDir
    run_id: RunId
    is_staged: bool
    may_overwrite: bool
    receipts: Folder

    @classmethod
    def of(cls, job: JobContext) -> Self:
        """Opens the folder that this job writes to, whether or not it is locked yet."""
        output_dir = job.workspace.output_dir(job.plan, "model")
        key = digest(job.plan.recipe, output_dir.folder.uri)[:32]
        return cls(
            job.layout,
            output_dir,
            job.workspace.run_id(job.plan, "model"),
            is_staged=output_dir is job.workspace.dirs["model"].staging,
            may_overwrite=job.spec.output.overwrite,
            receipts=job.work.folder / "receipts" / key,
        )

    @classmethod
    def open(cls, job: JobContext) -> Self:
        """Opens the folder that `prepare` locked for this job."""
        model = cls.of(job)
        model.require_lock()
        return model

    @property
    def folder(self) -> Folder:
        return self.output_dir.folder

    def require_lock(self) -> OutputLock:
        return self.output_dir.require_lock(self.run_id)

    @property
    def is_published(self) -> bool:
        return not self.is_staged and self.output_dir.is_complete

    @property
    def may_rewrite(self) -> bool:
        """Whether changed files may be written again. A published file may have been edited."""
        return self.may_overwrite or not self.is_published

    @property
    def has_another_config(self) -> bool:
        return self.is_published and self.folder.read(CONFIG) != as_json(self.layout.config)

    @property
    def config_hash(self) -> str:
        return digest_of_bytes([as_json(self.layout.config)])

    def unwritten(self) -> list[str]:
        """Returns the files that quantize has yet to write, or may mend."""
        lock, present = self.require_lock(), self.folder.files(recursive=True)
        is_published, may_rewrite = self.is_published, self.may_rewrite

        def is_written(name: str) -> bool:
            if name not in present or (may_rewrite and name in lock.damaged):
                return False
            if is_published or name in lock.hashes:
                return True
            receipt = self._receipt(name)
            return receipt is not None and receipt.size == present[name].size

        return [name for name in lock.files if name not in PUBLISHED_LAST and not is_written(name)]

    def delete_for_rewrite(self, names: list[str]) -> None:
        """Deletes files that are to be written again. New weights must be verified anew."""
        lock, fields = self.require_lock(), dict[str, list[str]](damaged=[])
        if any(name.endswith(".safetensors") for name in names):
            # Format version 1 may have laid its tensors out otherwise, so none of its files stays.
            names = lock.files if lock.alias else names
            names = [CONFIG, INDEX, *names]
            fields["files"] = [n for n in self.layout.files if n != CARD or n in lock.files]
        self.folder.delete(names)
        hashes = {name: sha256 for name, sha256 in lock.hashes.items() if name not in names}
        self.output_dir.update_lock(self.run_id, hashes=hashes, **fields)

    def record_hashes(self, verified: Mapping[str, str] | None = None) -> None:
        """Copies the receipts' hashes into the lock.

        A file of format version 1 has no receipt, and gets its hash from `verified`.
        """
        lock = self.require_lock()
        receipts = {name: self._receipt(name) for name in lock.files if name not in lock.hashes}
        hashes = {name: receipt.sha256 for name, receipt in receipts.items() if receipt}
        hashes.update(verified or {})
        hashes[CONFIG] = self.config_hash
        self.output_dir.update_lock(
            self.run_id, hashes=dict(sorted((lock.hashes | hashes).items()))
        )

    def publish(self, card: Callable[[], str]) -> None:
        """The card has no hash, since it is there to be edited. A published one is left alone."""
        if not self.is_published and CARD in self.require_lock().files:
            self.folder.write(CARD, card().encode(errors="replace"))
        if not self.is_published or (self.may_overwrite and self.has_another_config):
            self.write(CONFIG, [as_json(self.layout.config)])

    def write(self, file: str, content: Iterable[bytes | memoryview]) -> None:
        """Streams a file. Its receipt is stored after its last byte, just before it appears."""

        total = hashlib.sha256()

        def hashed(piece: bytes | memoryview) -> bytes | memoryview:
            total.update(piece)
            return piece

        def with_receipt(pieces: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
            size = 0
            for piece in pieces:
                size += len(piece)
                yield piece
            # A large file takes minutes to write, and appears only after this check.
            self.require_lock()
            receipt = _Receipt(size=size, sha256=total.hexdigest())
            self.receipts.write(f"{file}.json", receipt.model_dump_json().encode())

        # Making, hashing and writing each have a thread, since they take about as long.
        with (
            closing(made_ahead(content, _PIECES_AHEAD)) as made,
            closing(map_ahead(hashed, made, threads=1, most=_PIECES_AHEAD)) as pieces,
        ):
            self.folder.write_stream(file, with_receipt(pieces))
        try:
            self.require_lock()
        except StageError as error:
            # Another job has just locked the folder, and would take this file for its own.
            if error.cause is Cause.OUTPUT_TAKEN:
                self.folder.delete([file])
            raise

    def _receipt(self, file: str) -> _Receipt | None:
        return self.receipts.read_model(f"{file}.json", _Receipt)
