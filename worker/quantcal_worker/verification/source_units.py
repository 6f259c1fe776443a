"""Cuts what the evaluations and the search need of the source into units for any of its engines.

Calibration's replicas run them, so that the source is loaded once. Verification runs any that are
left: a job may have no calibration, or one that was interrupted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from quantcal_worker.common.packing import pack
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations import evaluations_of
from quantcal_worker.verification.evaluations.base import SourceMeasurement
from quantcal_worker.verification.sensitivity import Sensitivities
from quantcal_worker.workspace.context import JobContext

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


@dataclass(frozen=True)
class SourceUnit:
    """Implements `calibration.units.EvalUnit`, with some of one evaluation's files."""

    index: int
    run: EvalRun
    kind: type[SourceMeasurement]
    files: Mapping[str, int]
    """The tokens that are run for each file."""

    @property
    def tokens(self) -> int:
        return sum(self.files.values())

    def is_stored(self) -> bool:
        return self.files.keys().isdisjoint(self.kind(self.run).missing_source_files())

    def measure(self, engine: "EvalEngine") -> dict[str, bytes]:
        evaluation = self.kind(self.run)
        return {file: evaluation.measure_source(engine, file) for file in self.files}

    def store(self, results: Mapping[str, bytes]) -> None:
        parallel_map(self.run.cache.folder.write, results, results.values())


def source_run(job: JobContext) -> EvalRun:
    return EvalRun(job, scales={}, hashes={}, copy_key="", subject="source")


def missing_units(run: EvalRun) -> list[SourceUnit]:
    """Returns the units whose files the cache lacks. They are numbered on from calibration's."""
    return _units(run, [*evaluations_of(run), Sensitivities(run)])


def units_for_calibration(job: JobContext) -> list[SourceUnit]:
    """A job that is measured already has none, since `prepare` then stores no rows."""
    run = source_run(job)
    if job.plan.evaluates_source and run.cache.rows():
        return missing_units(run)
    return _units(run, [Sensitivities(run)]) if job.plan.search else []


def search_tokens_left(job: JobContext) -> int:
    if not job.plan.search:
        return 0
    return sum(Sensitivities(source_run(job)).missing_source_files().values())


def _units(run: EvalRun, measurements: list[SourceMeasurement]) -> list[SourceUnit]:
    indexes, most = count(len(run.job.plan.units)), run.job.spec.engine.max_batched_tokens
    return [
        SourceUnit(next(indexes), run, type(measurement), dict(files))
        for measurement in measurements
        for files in pack(measurement.missing_source_files().items(), lambda file: file[1], most)
    ]
