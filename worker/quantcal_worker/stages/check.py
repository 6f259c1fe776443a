"""Plans a job, compares it with what its output holds already, and writes nothing.

`quantcal plan` shows the result, and `prepare` stores it.
"""

from dataclasses import replace

from quantcal_api.outcome import PlanSummary
from quantcal_api.spec import Spec
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import Device
from quantcal_worker.planning.planner import PlannedJob, plan_job
from quantcal_worker.verification.gate import needs_engines
from quantcal_worker.verification.source_units import search_tokens_left


def check(
    spec: Spec,
    *,
    engines_are_local: bool = False,
    is_dry_run: bool = False,
    quantizer: Device | None = None,
) -> PlannedJob:
    """Plans the job, or refuses it. The options are those of `plan_job`."""
    job = plan_job(
        spec, engines_are_local=engines_are_local, is_dry_run=is_dry_run, quantizer=quantizer
    )
    if not spec.output.overwrite:
        _check_output_is_available(job)
    return replace(job, is_measured=_is_measured(job))


def summarize(job: PlannedJob) -> PlanSummary:
    """Returns the job's size, and which of its results are stored already."""
    search_tokens = search_tokens_left(job)
    size = job.layout.size_bytes if job.spec.quantization else None
    return job.plan.summary.replace(
        calibrated=not (job.workspace.uncalibrated(job.plan) or search_tokens),
        search_tokens=search_tokens,
        search_round=len(job.search.rounds) if job.search else 0,
        checkpoint_bytes=job.plan.search.most_bytes
        if _may_change(job) and job.plan.search
        else size,
        refines_on=job.plan.refinement.device
        if job.plan.refinement and has_to_write(job)
        else None,
        measured=job.is_measured,
        replaces=bool(job.workspace.staged_outputs(job.plan)),
    )


def has_to_write(job: PlannedJob) -> bool:
    model = ModelFolder.of(job)
    if _may_change(job) or not model.output_dir.keeps_files(job.locks["model"]):
        return True
    return bool(model.unwritten())


def _may_change(job: PlannedJob) -> bool:
    """Tells whether a search may yet choose another checkpoint."""
    return job.spec.searches and not (job.search and job.search.is_settled)


def size_in_words(plan: PlanSummary) -> str:
    counts = {"sample": plan.samples, "token": plan.tokens, "unit": plan.units}
    return ", ".join(progress.counted(count, noun) for noun, count in counts.items())


def _check_output_is_available(job: PlannedJob) -> None:
    try:
        job.workspace.check_available(job.locks)
    except StageError as error:
        stored = job.workspace.dirs["calibration"].live.read_lock()
        holds_back = job.rows.held_out and job.rows.held_out.origin == "held-back"
        if not (holds_back and stored and stored.format_version == 1):
            raise
        raise StageError(
            error.cause,
            f"{error}. Version 0.1.0 calibrated on every row. To reuse this job's results from it, "
            "set verification.dataset.uri",
        ) from error


def _is_measured(job: PlannedJob) -> bool:
    if not job.plan.verification or _may_change(job):
        return False
    model = ModelFolder.of(job)
    return model.output_dir.keeps_files(job.locks["model"]) and not needs_engines(job, model)
