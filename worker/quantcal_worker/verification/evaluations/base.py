"""The protocol of an evaluation: its key, how it runs, and how it is judged.

A new evaluation is a subclass in a file of its own, and an entry in `EVALUATIONS`. To show its
result, give `report.contents.Report` a field, and fill it in `report.assemble`.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Failure
from quantcal_worker.common.damage import missing_input
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.verification.eval_run import PREDICTING, EngineMode, EvalRun
from quantcal_worker.verification.result_cache import ROWS

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine

Result = TypeVar("Result", bound=ApiModel)


class SourceMeasurement:
    """The `measure_` methods run beside the engine, and the others in the stage's own process."""

    def __init__(self, run: EvalRun) -> None:
        self.run, self.cache = run, run.cache

    def missing_source_files(self) -> dict[str, int]:
        """Returns the files of `measure_source` that the cache lacks, and the tokens of each."""
        return {}

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        """Returns one of the cache's files from the source's engine.

        Data derived from prompts must be stored as safetensors, which the clean-up deletes.
        """
        raise NotImplementedError


class Evaluation(SourceMeasurement, ABC, Generic[Result]):
    RESULT: type[Result]
    MODE: ClassVar[EngineMode] = PREDICTING
    """How vLLM is started. The evaluations of one mode share one engine of each model."""

    @cached_property
    def rows(self) -> list[Sample]:
        if not (rows := self.cache.rows()):
            raise missing_input(f"{self.cache.folder.uri}/{ROWS}")
        return rows

    @property
    @abstractmethod
    def key(self) -> str:
        """The result's name in the cache, which must change with the evaluation's own settings."""

    @property
    def is_requested(self) -> bool:
        return True

    def skip_note(self, *, has_failed: bool) -> str | None:
        """Returns why this evaluation is skipped, for the report, or None if it runs."""
        return None

    @abstractmethod
    def measure_checkpoint(self, engine: "EvalEngine") -> Result:
        """Returns figures that do not depend on the job's limits, so that those may change."""

    def judge(self, result: Result) -> list[Failure]:
        """Returns the reasons not to publish the checkpoint."""
        return []

    def overshoot(self, result: Result) -> float:
        """Returns the largest ratio of a loss to its limit, of those that larger schemes mend."""
        return 0


def ratio(loss: float, limit: float) -> float:
    """A limit may be zero, and the result must stay finite, since it is stored as JSON."""
    return loss / max(limit, 1e-12)
