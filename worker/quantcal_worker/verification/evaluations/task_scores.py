"""Scores both models on `verification.tasks`, and holds the checkpoint to each `minRecovery`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause, Failure
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import PlannedTask
from quantcal_worker.tasks.requests import Answer, Answers, Requests
from quantcal_worker.tasks.scores import Score, figure
from quantcal_worker.verification.evaluations.base import Evaluation, ratio

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine
    from quantcal_worker.tasks.harness import Harness


class ScoresByTask(ApiModel):
    scores: dict[str, list[Score]]
    """By the name that the job gives."""


class TaskScores(Evaluation[ScoresByTask]):
    RESULT = ScoresByTask

    @property
    def key(self) -> str:
        return f"tasks-{digest(self.run.planned.tasks)[:16]}"

    @property
    def is_requested(self) -> bool:
        return bool(self.run.planned.tasks)

    def missing_source_files(self) -> dict[str, int]:
        tasks = self.run.planned.tasks
        files = dict(pair for t in tasks for pair in zip(t.files("answers"), t.chunks, strict=True))
        present = self.cache.folder.files()
        return {file: tokens for file, tokens in files.items() if file not in present}

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        answers = self._answer(engine, file.replace("-answers-", "-requests-"))
        return Answers(answers).model_dump_json().encode()

    def measure_checkpoint(self, engine: "EvalEngine") -> ScoresByTask:
        # These import lm-eval, which takes seconds.
        from quantcal_worker.tasks.harness import Harness
        from quantcal_worker.tasks.library import open_library

        job, scores = self.run.job, {}
        with open_library(job.spec) as library:
            harness = Harness(job.spec, job.layout.source, library)
            for task in self.run.planned.tasks:
                _check_unchanged(harness, task)
            for task in self.run.planned.tasks:
                stored = (self.cache.require(file, Answers) for file in task.files("answers"))
                source = [answer for each in stored for answer in each.root]
                own = list(self._checkpoint_answers(engine, task))
                scores[task.name] = harness.score(task.name, task.limit, source, own)
        return ScoresByTask(scores=scores)

    def with_limits(self, result: ScoresByTask) -> list[Score]:
        """Returns all scores. Those that the gate judges have their `min_recovery`."""
        return [
            score.replace(min_recovery=task.min_recovery if score.is_gated else None)
            for task in self.run.job.spec.verification.tasks
            for score in result.scores[task.name]
        ]

    def judge(self, result: ScoresByTask) -> list[Failure]:
        return [
            Failure(
                cause=Cause.RECOVERY_TOO_LOW,
                message=f"{score.metric.removesuffix(',none')} on {score.name} went from "
                f"{score.source:.4g} to {figure(score.checkpoint)}, a recovery of "
                f"{score.recovery:.4g}, below its minRecovery of {score.min_recovery:g}",
            )
            for score in self.with_limits(result)
            if _overshoot(score) > 1
        ]

    def overshoot(self, result: ScoresByTask) -> float:
        return max(map(_overshoot, self.with_limits(result)))

    def _checkpoint_answers(self, engine: "EvalEngine", task: PlannedTask) -> Iterator[Answer]:
        with progress.track(f"Running {task.name}, tokens", sum(task.chunks)) as advance:
            for file, tokens in zip(task.files("requests"), task.chunks, strict=True):
                yield from self._answer(engine, file)
                advance(tokens)

    def _answer(self, engine: "EvalEngine", file: str) -> list[Answer]:
        return engine.answer(self.cache.require(file, Requests).root)


def _check_unchanged(harness: "Harness", task: PlannedTask) -> None:
    try:
        asked = harness.ask(task.name, task.limit)
    except StageError as error:
        # The task worked when the job was planned, so the Hub may only be down for a while.
        raise StageError(Cause.STORAGE_FAULT, error.message) from error
    if asked.digest != task.digest:
        message = f"the task {task.name} has changed since the job was planned"
        raise StageError(Cause.INVALID_DATASET, message)


def _overshoot(score: Score) -> float:
    if score.min_recovery is None or score.recovery is None:
        return 0
    # Rounded, so that 49 of 50 meets a limit of 0.98.
    return ratio(round(1 - score.recovery, 9), round(1 - score.min_recovery, 9))
