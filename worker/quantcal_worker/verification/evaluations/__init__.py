"""The table of evaluations. Start with `base`, which says how to add one."""

from typing import Any, Final

from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations.base import Evaluation
from quantcal_worker.verification.evaluations.block_errors import BlockErrors
from quantcal_worker.verification.evaluations.held_out import HeldOutAccuracy
from quantcal_worker.verification.evaluations.loaded_scales import LoadedScales
from quantcal_worker.verification.evaluations.serving_speed import ServingSpeed
from quantcal_worker.verification.evaluations.task_scores import TaskScores

EVALUATIONS: Final[list[type[Evaluation[Any]]]] = [
    LoadedScales,
    HeldOutAccuracy,
    BlockErrors,
    TaskScores,
    ServingSpeed,
]
"""They run and are judged in this order, which puts a cause before its symptoms."""


def evaluations_of(run: EvalRun) -> list[Evaluation[Any]]:
    """Returns the evaluations that the job asks for, and that share the engine of this run."""
    in_mode = (kind(run) for kind in EVALUATIONS if run.mode == kind.MODE)
    return [evaluation for evaluation in in_mode if evaluation.is_requested]
