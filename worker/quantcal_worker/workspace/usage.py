"""Records how long each stage ran and on how many GPUs, over all of its attempts and pods."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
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
    busy_seconds: float | None = None
    """For how long those GPUs ran rows or rounded weights, on average. 0.1.0 left it out."""
    recipe: str | None = None
    """The checkpoint that the time was spent on, if any. Several may share a calibration."""


@dataclass(frozen=True)
class Usage:
    folder: Folder

    @contextmanager
    def metered(
        self,
        stage: Stage,
        gpus: int,
        recipe: str | None = None,
        busy_seconds: Callable[[], float] = float,
    ) -> Iterator[None]:
        """Records the time spent in the `with` block, periodically and at its end."""
        name, start, ended = _new_name(stage), time.monotonic(), threading.Event()
        usage = UsageRecord(stage=stage, gpus=gpus, recipe=recipe)

        def record() -> None:
            busy, seconds = busy_seconds(), time.monotonic() - start
            self._write(name, usage.replace(seconds=seconds, busy_seconds=busy))

        def keep_recording() -> None:
            while not ended.wait(_PERIOD_SECONDS):
                record()

        threading.Thread(target=keep_recording, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            record()

    @contextmanager
    def busy(self, stage: Stage, gpus: int, recipe: str) -> Iterator[None]:
        """Records the block as work, within the time that another process may be metering."""
        start = time.monotonic()
        yield
        busy = time.monotonic() - start
        usage = UsageRecord(stage=stage, gpus=gpus, busy_seconds=busy, recipe=recipe)
        self._write(_new_name(stage), usage)

    def records(self, recipe: str | None) -> list[UsageRecord]:
        """Returns the records of calibration, and of the checkpoint with this recipe."""
        found = (self.folder.read_model(name, UsageRecord) for name in self.folder.files())
        return [usage for usage in found if usage and usage.recipe in (None, recipe)]

    def _write(self, name: str, usage: UsageRecord) -> None:
        # A lost record must neither fail the stage nor hide why it failed.
        with suppress(StageError):
            self.folder.write(name, usage.model_dump_json().encode())


def idle_gpu_seconds(records: Sequence[UsageRecord]) -> float | None:
    """Returns None if a record does not say how busy its GPUs were."""
    if any(usage.busy_seconds is None for usage in records):
        return None
    return max(0, sum(each.gpus * (each.seconds - (each.busy_seconds or 0)) for each in records))


def _new_name(stage: Stage) -> str:
    return f"{stage}-{secrets.token_hex(8)}.json"
