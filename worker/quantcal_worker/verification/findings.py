"""Runs whichever of a verification's tasks have no stored result, and gathers the results."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from quantcal_api.outcome import Cause, Failure
from quantcal_worker import progress
from quantcal_worker.engine.failures import NoKernelError
from quantcal_worker.errors import StageError
from quantcal_worker.report.contents import ServingFigures
from quantcal_worker.verification.gate import judge
from quantcal_worker.verification.records import Measurement, Records
from quantcal_worker.verification.task import Task

Run = Callable[[Task], None]

_OF_A_SCALE = re.compile(r"(not initialized from checkpoint: .|or parameter named )'[\w.]*scale")


@dataclass(frozen=True)
class Findings:
    failures: list[Failure] = field(default_factory=list)
    measurement: Measurement | None = None
    serving: ServingFigures | None = None


def examine(source: Task, records: Records, run: Run) -> Findings:
    """`source` is the first task. A checkpoint that vLLM cannot load raises."""
    checkpoint = replace(source, subject="checkpoint", emulated=source.planned.emulated)
    if records.measurement() is None:
        if not records.has_baseline:
            run(source)
        _measure(checkpoint, run)
    if (measurement := records.measurement()) is None:
        raise StageError(Cause.STORAGE_FAULT, "the checkpoint changed while it was being measured")

    limits = source.spec.verification
    failures = judge(measurement, limits)
    if failures or measurement.emulated or not (serving := limits.serving):
        return Findings(failures, measurement)
    speeds = {}
    for task in (source, checkpoint):
        if not records.speed(task.subject, serving):
            run(replace(task, serving=serving))
        speeds[task.subject] = records.speed(task.subject, serving)
    return Findings([], measurement, ServingFigures.model_validate(dict(serving) | speeds))


def _measure(checkpoint: Task, run: Run) -> None:
    try:
        return run(checkpoint)
    except StageError as error:
        if error.cause is not Cause.INVALID_MODEL:
            raise
        # Only the text is kept. The traceback holds what the engine had loaded.
        said, no_kernel = error.message, isinstance(error, NoKernelError)
    if no_kernel and not checkpoint.emulated:
        progress.warn(f"{said}. The checkpoint is measured by its loader's formula instead")
        return _measure(replace(checkpoint, emulated=said), run)
    # The source has loaded, so the fault is the checkpoint's.
    raise StageError(
        Cause.SCALE_NOT_LOADED if _OF_A_SCALE.search(said) else Cause.NOT_SERVABLE, said
    )
