"""Keeps verification's results in work/, so that no model is loaded twice for the same answer."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, Self, TypeVar

import numpy as np
from pydantic import BaseModel, RootModel

from quantcal_api.base import ApiModel
from quantcal_worker.common.damage import missing_input
from quantcal_worker.common.digests import digest
from quantcal_worker.dataset.sample import Sample, token_digest
from quantcal_worker.plan.types import Baseline
from quantcal_worker.storage import Folder
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.tasks.requests import Request, Requests
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.image_store import IMAGES, ImageStore
from quantcal_worker.workspace.work import whole_tensor_files

_Model = TypeVar("_Model", bound=BaseModel)

ROWS: Final = "rows.json"


@dataclass(frozen=True)
class ResultCache:
    folder: Folder
    """The baseline's folder, which all checkpoints of the source share."""
    baseline: Baseline
    checkpoint: str
    """A digest of the checkpoint's files, and of how it is served."""

    @classmethod
    def open(cls, job: JobContext, hashes: Mapping[str, str] | None = None) -> Self:
        """`hashes` are those of the checkpoint's files. The source's files do not need them."""
        planned = job.plan.verification
        assert planned
        folder = job.work.folder / "verification" / digest(planned.baseline)[:32]
        return cls(folder, planned.baseline, digest(hashes, planned)[:32])

    def write_rows(self, rows: Sequence[Sample], requests: Mapping[str, list[Request]]) -> None:
        """Stores the held-out rows, and the tasks' requests by file. The rows come last."""
        contents = (Requests(each).model_dump_json().encode() for each in requests.values())
        parallel_map(self.folder.write, requests, contents)
        self._images.write("rows", rows)
        self.folder.write(ROWS, json.dumps([row.ids.tolist() for row in rows]).encode())

    def rows(self) -> list[Sample]:
        """Returns the held-out rows, or none if a job has succeeded or their file is damaged."""
        stored = self.folder.read_model(ROWS, RootModel[list[list[int]]])
        ids = [np.array(row, np.int32) for row in (stored.root if stored else [])]
        rows = list(map(Sample, ids))
        if self.baseline.images:
            rows = self._images.read("rows", ids) or []
            if not self._images.has_images_of(rows):
                return []
        return rows if token_digest(rows) == self.baseline.tokens else []

    @property
    def _images(self) -> ImageStore:
        return ImageStore(self.folder / IMAGES)

    def missing_tensor_files(self, names: Collection[str]) -> set[str]:
        return set(names) - whole_tensor_files(self.folder, names)

    def file_of(self, key: str) -> str:
        """Returns the name of a result that holds for this checkpoint alone."""
        return f"{self.checkpoint}-{key}.json"

    def write(self, key: str, result: ApiModel) -> None:
        self.folder.write(self.file_of(key), result.model_dump_json().encode())

    def require(self, file: str, model: type[_Model]) -> _Model:
        """Reads a file that an earlier step stored. A damaged one goes, to be made again."""
        if (found := self.folder.read_model(file, model)) is None:
            self.folder.delete([file])
            raise missing_input(f"{self.folder.uri}/{file}")
        return found

    def read(self, key: str, model: type[_Model]) -> _Model | None:
        """Returns None if the result is missing or damaged."""
        return self.folder.read_model(self.file_of(key), model)
