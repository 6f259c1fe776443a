"""Gathers the evaluations' stored results, and judges them by the job's limits."""

from dataclasses import dataclass, field, replace
from typing import Any, Final, cast

from pydantic import ValidationError

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause, Failure
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations import EVALUATIONS, evaluations_of
from quantcal_worker.verification.evaluations.base import Evaluation, Result
from quantcal_worker.verification.evaluator import Measurement, measurement_key

_LOSSES: Final = (
    Cause.KL_TOO_HIGH,
    Cause.PERPLEXITY_TOO_HIGH,
    Cause.RECOVERY_TOO_LOW,
    Cause.DRAFT_COLLAPSED,
)


@dataclass
class VerificationResult:
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    results: dict[type[Evaluation[Any]], ApiModel] = field(default_factory=dict)
    overshoot: float = 0
    """The largest ratio of a loss to its limit, among those that larger schemes mend."""
    run: EvalRun | None = None
    """How the checkpoint was loaded. It is None if the checkpoint failed before that."""
    input_rounding: str | None = None
    """What rounded the inputs of a served checkpoint, if only Blackwell does so unasked."""
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that was judged."""
    damaged: list[str] = field(default_factory=list)
    """The files that are not as they were written."""

    @property
    def is_sound(self) -> bool:
        """Whether the checkpoint works, and at worst loses more than its limits allow."""
        return all(each.cause in _LOSSES for each in self.failures)

    def of(self, evaluation: type[Evaluation[Result]]) -> Result | None:
        return cast("Result | None", self.results.get(evaluation))


def gather_results(first: EvalRun) -> tuple[VerificationResult, EvalRun | None]:
    """Returns the results so far, and the checkpoint's next run unless they are complete."""
    result = VerificationResult()
    for mode in dict.fromkeys(kind.MODE for kind in EVALUATIONS):
        run = replace(result.run or first, mode=mode)
        notes = [each.skip_note(has_failed=bool(result.failures)) for each in evaluations_of(run)]
        if all(notes):  # No evaluation needs this mode's engines.
            result.notes += filter(None, notes)
        elif not _add_stored(result, run):
            return result, run
    return result, None


def _add_stored(result: VerificationResult, run: EvalRun) -> bool:
    """Adds the results of one engine, and returns whether the cache had them."""
    if (stored := run.cache.read(measurement_key(run), Measurement)) is None:
        return False
    # The first engine may have found no kernel. Its results count while the job allows emulation.
    may_differ = run.job.spec.verification.allow_emulation and result.run is None
    if stored.emulated != run.emulated and not may_differ:
        return False
    result.run = replace(run, emulated=stored.emulated)
    result.input_rounding = result.input_rounding or stored.input_rounding
    result.notes += stored.notes
    if stored.emulated != run.emulated:
        result.notes.append("vLLM could not serve the checkpoint on the GPUs that verified it")
    for evaluation in evaluations_of(result.run):
        try:
            figures = evaluation.RESULT.model_validate(stored.results.get(evaluation.key))
        except ValidationError:
            return False
        result.results[type(evaluation)] = figures
        result.failures += evaluation.judge(figures)
        result.overshoot = max(result.overshoot, evaluation.overshoot(figures))
    return True
