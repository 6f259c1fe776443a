"""Records how long each stage ran and on how many GPUs, over all of its attempts and pods."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Final

from quantcal_api.base import ApiModel
from quantcal_api.stages import Stage
from quantcal_worker.common.errors import StageError
from quantcal_worker.storage import Folder

_PERIOD_SECONDS: Final = 30
"""The most time that goes uncounted when a pod is killed."""


class UsageRecord(ApiModel):
    """The time that one process spent on a stage."""

    stage: Stage
    gpus: int
    seconds: float = 0
    recipe: str | None = None
    """The checkpoint that the time was spent on, if any. Several may share a calibration."""


@dataclass(frozen=True)
class Usage:
    folder: Folder

    @contextmanager
    def metered(self, stage: Stage, gpus: int, recipe: str | None = None) -> Iterator[None]:
        """Records the time spent in the `with` block, periodically and at its end."""
        name, start = f"{stage}-{secrets.token_hex(8)}.json", time.monotonic()
        ended = threading.Event()

        def record() -> None:
            usage = UsageRecord(
                stage=stage, gpus=gpus, seconds=time.monotonic() - start, recipe=recipe
            )
            # A lost record must neither fail the stage nor hide why it failed.
            with suppress(StageError):
                self.folder.write(name, usage.model_dump_json().encode())

        def keep_recording() -> None:
            while not ended.wait(_PERIOD_SECONDS):
                record()

        threading.Thread(target=keep_recording, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            record()

    def records(self, recipe: str | None) -> list[UsageRecord]:
        """Returns the records of calibration, and of the checkpoint with this recipe."""
        found = (self.folder.read_model(name, UsageRecord) for name in self.folder.files())
        return [usage for usage in found if usage and usage.recipe in (None, recipe)]
