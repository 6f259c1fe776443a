"""What verification keeps in work/, so that no model is loaded twice for the same answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Accuracy, Failure
from quantcal_api.spec import Serving, Spec
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.dataset.tokens import TokenIds
from quantcal_worker.digests import digest
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.plan import Plan
from quantcal_worker.source.model import INDEX
from quantcal_worker.storage import Folder
from quantcal_worker.verification.speed import Speed

Subject = Literal["source", "checkpoint"]

_ROWS = "rows.json"
_BLOCKS = "blocks.safetensors"
"""Written last, so it marks the baseline as whole."""


class Measurement(ApiModel):
    """Of a checkpoint that the engine has loaded."""

    emulated: str | None
    tensor_parallel: int
    scales_read: int
    failures: list[Failure]
    notes: list[str]
    accuracy: Accuracy | None
    draft: Accuracy | None
    block_errors: dict[str, float] = Field(default_factory=dict)


@dataclass(frozen=True)
class Records:
    folder: Folder
    """One for each baseline."""
    checkpoint: str
    """Changes with its config, any of its tensor files, and with how it is served."""

    @classmethod
    def open(cls, spec: Spec, plan: Plan, blueprint: Blueprint) -> Self:
        assert plan.verification
        workspace = Workspace(spec)
        present = workspace.model.folder.files()
        names = (INDEX, *blueprint.documents, *blueprint.weight_files)
        files = [blueprint.recipe, *(repr(present.get(name)) for name in names)]
        work = workspace.work(plan.fingerprint).folder
        return cls(
            work / "verification" / digest(plan.verification.baseline)[:32],
            digest(workspace.model.folder.uri, blueprint.config, files, plan.verification)[:32],
        )

    def write_rows(self, rows: Sequence[TokenIds]) -> None:
        self.folder.write(_ROWS, json.dumps([row.tolist() for row in rows]).encode())

    def rows(self) -> list[list[int]]:
        return list(json.loads(self.folder.read(_ROWS)))

    def write_predictions(self, row: int, content: bytes) -> None:
        self.folder.write(f"{row:06}.safetensors", content)

    def predictions(self, row: int) -> bytes:
        return self.folder.read(f"{row:06}.safetensors")

    def write_blocks(self, content: bytes) -> None:
        self.folder.write(_BLOCKS, content)

    def blocks(self) -> bytes:
        return self.folder.read(_BLOCKS)

    @property
    def has_baseline(self) -> bool:
        return _BLOCKS in self.folder.files()

    def write_measurement(self, measurement: Measurement) -> None:
        self.folder.write(f"{self.checkpoint}.json", measurement.model_dump_json().encode())

    def measurement(self) -> Measurement | None:
        content = self._read(f"{self.checkpoint}.json")
        return Measurement.model_validate_json(content) if content else None

    def write_speed(self, subject: Subject, serving: Serving, speed: Speed) -> None:
        self.folder.write(self._speed_file(subject, serving), speed.model_dump_json().encode())

    def speed(self, subject: Subject, serving: Serving) -> Speed | None:
        content = self._read(self._speed_file(subject, serving))
        return Speed.model_validate_json(content) if content else None

    def _speed_file(self, subject: Subject, serving: Serving) -> str:
        # The source's is not shared between checkpoints, whose GPUs may differ.
        return f"{self.checkpoint}-{subject}-{digest(serving)[:16]}.json"

    def _read(self, name: str) -> bytes | None:
        try:
            return self.folder.read(name)
        except FileNotFoundError:
            return None
