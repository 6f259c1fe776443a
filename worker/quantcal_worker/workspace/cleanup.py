"""Deletes the prompts, their images and the partial results from work/, and keeps the measurements.

Several jobs may share work/. Until a job ends, each directory that it writes has a reference to the
job's fingerprint, and only work with no reference is deleted.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from quantcal_worker.common.digests import digest
from quantcal_worker.storage import Folder
from quantcal_worker.storage.backend import parallel_map

_REFERENCES: Final = "pins"
_DELETABLE: Final = re.compile(
    r"([0-9a-f]{64})/((units|partials)/.+"
    r"|verification/\w+/(rows\.json|task-.+|images/.+|.+\.safetensors))"
)
"""The source's predictions are deleted too, because they reveal the held-out rows."""


@dataclass(frozen=True)
class WorkReferences:
    """The references are small files in work/pins, one for each output directory."""

    work: Folder
    root: Folder

    def add(self, folders: Iterable[Folder], fingerprint: str) -> None:
        for folder in folders:
            (self.work / _REFERENCES).write(self._name(folder), fingerprint.encode())

    def remove(self, folders: Iterable[Folder]) -> None:
        (self.work / _REFERENCES).delete(map(self._name, folders))

    def delete_unreferenced_work(self) -> None:
        work, referenced = self.work, set()
        for name in (work / _REFERENCES).files():
            with suppress(FileNotFoundError):
                referenced.add((work / _REFERENCES).read(name))
        found = filter(None, map(_DELETABLE.fullmatch, work.files(recursive=True)))
        unreferenced = {each[0]: each[1] for each in found if each[1].encode() not in referenced}
        parallel_map(work.delete, ([name] for name in unreferenced))
        for fingerprint in set(unreferenced.values()):
            (work / fingerprint).tidy()

    def _name(self, folder: Folder) -> str:
        """Returns a reference's file name, which stays the same if the whole output is moved."""
        return digest(folder.uri.removeprefix(self.root.uri))[:32]
