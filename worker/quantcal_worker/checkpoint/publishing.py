"""Writes files into a model folder for as long as the run holds it. config.json publishes it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.formats.base import Document
from quantcal_worker.errors import StageError
from quantcal_worker.output.destination import Claim, Destination
from quantcal_worker.source.model import CONFIG


def as_json(document: Document) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()


@dataclass(frozen=True)
class ModelFolder:
    destination: Destination
    claim: Claim

    @property
    def is_written(self) -> bool:
        """Whether all is there, with or without config.json."""
        present = self.destination.folder.files(recursive=True)
        return {CONFIG, *present} >= set(self.claim.files)

    @property
    def is_published(self) -> bool:
        return CONFIG in self.destination.folder.files()

    def publish(self, config: Document) -> None:
        if not self.is_published:
            self.write(CONFIG, [as_json(config)])

    def withdraw(self) -> None:
        self.destination.check_held(self.claim)
        self.destination.folder.delete([CONFIG])

    def write(self, file: str, content: Iterable[bytes | memoryview]) -> None:
        def while_held() -> Iterator[bytes | memoryview]:
            yield from content
            # A large file takes minutes, and appears only after this.
            self.destination.check_held(self.claim)

        self.destination.folder.write_stream(file, while_held())
        try:
            self.destination.check_held(self.claim)
        except StageError as error:
            # The folder changed hands in that instant, and its new job would take this for its own.
            if error.cause is Cause.OUTPUT_TAKEN:
                self.destination.folder.delete([file])
            raise
