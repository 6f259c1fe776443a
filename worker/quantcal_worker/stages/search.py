"""The search stage chooses the first round's schemes. The verify stage asks for later rounds."""

from collections import Counter

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.checkpoint.refining import files_to_rewrite
from quantcal_worker.common import progress
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.sizes import format_size, parse_size
from quantcal_worker.plan.types import Round, SearchRecord
from quantcal_worker.quantization.candidates import Candidates
from quantcal_worker.quantization.search import MOST_ROUNDS, first_round, next_round
from quantcal_worker.stages.prepare import open_or_prepare_again
from quantcal_worker.verification.evaluations.held_out import HeldOutAccuracy
from quantcal_worker.verification.launcher import Launcher
from quantcal_worker.verification.result import VerificationResult
from quantcal_worker.verification.sensitivity import Sensitivities
from quantcal_worker.verification.source_units import search_tokens_left, source_run
from quantcal_worker.workspace.context import JobContext


class NextRoundError(StageError):
    """The checkpoint that the search wants now is not written yet."""

    def __init__(self, record: SearchRecord) -> None:
        *_, last, wanted = record.rounds
        verdict = "passed with room to spare" if last.passed else "failed"
        super().__init__(
            Cause.NEXT_ROUND,
            f"a checkpoint of {format_size(last.bytes)} {verdict}, so round "
            f"{len(record.rounds)} of at most {MOST_ROUNDS} tries one of "
            f"{format_size(wanted.bytes)}: quantize and verify must run again",
        )


def search(spec: Spec, ray_address: str | None = None, wait_for_nodes: int = 0) -> None:
    if not (spec.quantization and spec.quantization.search):
        raise StageError(Cause.INVALID_SPEC, "the job has no quantization.search")
    job = open_or_prepare_again(spec)
    if job.search:
        progress.say("The schemes are already chosen")
        return
    run, loads_source = source_run(job), bool(search_tokens_left(job))
    if loads_source and spec.calibrates:
        message = f"{run.cache.folder.uri} lacks some sensitivities: run `quantcal calibrate`"
        raise DamagedWorkError(Cause.STAGE_OUT_OF_ORDER, message)
    on_gpus = loads_source and run.planned.baseline.device == "cuda"
    gpus = spec.verification_parallelism.tensor_parallel if on_gpus else 0
    with job.work.usage.metered(Stage.SEARCH, gpus, job.plan.recipe):
        if loads_source:
            with Launcher(ray_address, wait_for_nodes) as launcher:
                launcher.launch(run)
        candidates = Candidates(spec, job.layout, job.plan.coverage)
        is_refined = job.plan.refinement is not None
        record = candidates.record(Sensitivities(run).stored(), is_refined=is_refined)
    size = spec.quantization.search.max_size
    chosen = first_round(record, spec.limits.max_kl, parse_size(size) if size else None)
    _begin(job, ModelFolder.open(job), record, chosen)


def judge_round(job: JobContext, model: ModelFolder, result: VerificationResult) -> JobContext:
    """Records what the gate found, and raises `NextRoundError` unless this checkpoint stands."""
    if not (record := job.search) or result.damaged or model.is_published:
        return job
    assert job.spec.quantization and job.spec.quantization.search  # noqa: PT018
    accuracies = result.of(HeldOutAccuracy)
    accuracy = accuracies and accuracies.by_predictor["model"]
    measured = record.rounds[-1].replace(
        kl=accuracy.kl if accuracy else None,
        overshoot=result.overshoot if result.is_sound else None,
        passed=not result.failures,
    )
    record = record.replace(rounds=[*record.rounds[:-1], measured])
    if not job.spec.quantization.search.max_size and (new := next_round(record)):
        raise NextRoundError(_begin(job, model, record, new))
    model.output_dir.update_lock(model.run_id, search=record)
    return JobContext(job.spec, job.plan, job.workspace)


def _begin(job: JobContext, model: ModelFolder, record: SearchRecord, new: Round) -> SearchRecord:
    """One write of the lock changes the round, and marks the files that no longer hold."""
    layout = Candidates(job.spec, job.layout, job.plan.coverage).layout(new.schemes)
    job.work.write_quantization_plan(job.key_for(new.schemes), layout.plan)
    stale = files_to_rewrite(job.layout, layout, job.plan.refinement) if record.rounds else []
    record = record.replace(rounds=[*record.rounds, new])
    model.output_dir.update_lock(model.run_id, search=record, damaged=stale)
    if stale:
        model.delete_for_rewrite(stale)
    counts = [f"{n:,} take {scheme}" for scheme, n in Counter(new.schemes.values()).items()]
    progress.say(
        f"Round {len(record.rounds)} of the search has {layout.bits_per_weight:.2f} bits a weight. "
        f"Of {len(record.options):,} modules, {' and '.join(counts) or 'none changes'}"
    )
    return record
