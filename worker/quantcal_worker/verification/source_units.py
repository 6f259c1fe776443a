"""Cuts what the evaluations need of the source into units, which any engine of the source can run.

Calibration's replicas run them, so that the source is loaded once. Verification runs any that are
left: a job may have no calibration, or one that was interrupted.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from quantcal_worker.common.packing import pack
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations import evaluations_of
from quantcal_worker.verification.evaluations.base import Evaluation
from quantcal_worker.workspace.context import JobContext

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine


@dataclass(frozen=True)
class SourceUnit:
    """Implements `calibration.units.EvalUnit`, with some of one evaluation's files."""

    index: int
    run: EvalRun
    kind: type[Evaluation[Any]]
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


def missing_units(run: EvalRun) -> list[SourceUnit]:
    """Returns the units whose files the cache lacks. They are numbered on from calibration's."""
    indexes, most = count(len(run.job.plan.units)), run.job.spec.engine.max_batched_tokens
    return [
        SourceUnit(next(indexes), run, type(evaluation), dict(files))
        for evaluation in evaluations_of(run)
        for files in pack(evaluation.missing_source_files().items(), lambda file: file[1], most)
    ]


def units_for_calibration(job: JobContext) -> list[SourceUnit]:
    """Returns nothing for a job that is measured already, since `prepare` then stores no rows."""
    run = EvalRun(job, scales={}, hashes={}, copy_key="", subject="source")
    return missing_units(run) if job.plan.evaluates_source and run.cache.rows() else []
