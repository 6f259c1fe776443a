"""Writes files into a model folder for as long as the run holds it. config.json publishes it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.formats.base import Document
from quantcal_worker.errors import StageError
from quantcal_worker.output.destination import Claim, Destination
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.identity import open_planned_source
from quantcal_worker.planning.plan import Plan
from quantcal_worker.source.config import CONFIG


def as_json(document: Document) -> bytes:
    return f"{json.dumps(document, indent=2)}\n".encode()


@dataclass(frozen=True)
class ModelFolder:
    blueprint: Blueprint
    destination: Destination
    claim: Claim

    @classmethod
    def of(cls, blueprint: Blueprint, workspace: Workspace, plan: Plan) -> Self:
        return cls(blueprint, workspace.model, blueprint.claim(plan.fingerprint))

    @classmethod
    def open(cls, spec: Spec, plan: Plan) -> Self:
        """As a later stage finds it."""
        assert spec.quantization
        source = open_planned_source(spec, plan)
        blueprint = Blueprint.draw(spec, spec.quantization, source, plan.coverage)
        model = cls.of(blueprint, Workspace(spec), plan)
        model.destination.check_held(model.claim)
        return model

    @property
    def unwritten(self) -> list[str]:
        """Not counting config.json."""
        present = {CONFIG, *self.destination.folder.files(recursive=True)}
        return [name for name in self.claim.files if name not in present]

    @property
    def is_published(self) -> bool:
        return CONFIG in self.destination.folder.files()

    @property
    def has_another_config(self) -> bool:
        ours = as_json(self.blueprint.config)
        return self.is_published and self.destination.folder.read(CONFIG) != ours

    def publish(self) -> None:
        if not self.is_published:
            self.write(CONFIG, [as_json(self.blueprint.config)])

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
