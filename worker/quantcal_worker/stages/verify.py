"""Measures the checkpoint against its source, writes the report, and publishes it if it passes."""

from contextlib import AbstractContextManager, nullcontext

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common.damage import DamagedWorkError
from quantcal_worker.common.errors import StageError
from quantcal_worker.report.assemble import assemble_verified
from quantcal_worker.report.files import write_report
from quantcal_worker.stages.prepare import open_or_prepare_again, prepare_again
from quantcal_worker.stages.publish import publish
from quantcal_worker.stages.search import NextRoundError, judge_round
from quantcal_worker.verification.gate import needs_engines, verify_checkpoint
from quantcal_worker.verification.launcher import Launcher
from quantcal_worker.verification.result_cache import ResultCache
from quantcal_worker.workspace.context import JobContext


class RejectedError(StageError):
    """The checkpoint has failed, and its report is written."""


class _DamagedCheckpointError(RejectedError, DamagedWorkError):
    """The checkpoint's files are damaged, and `quantize` can write them again.

    `quantcal run` goes back and does so, as for any damaged work. `quantcal verify` reports it as a
    rejection.
    """


def verify(spec: Spec, ray_address: str | None = None, wait_for_nodes: int = 0) -> None:
    if not spec.verifies:
        raise StageError(Cause.INVALID_SPEC, "the job has no checkpoint, or turns verification off")
    job = open_or_prepare_again(spec)
    plan, workspace, model = job.plan, job.workspace, ModelFolder.open(job)
    if job.search and job.search.rounds[1:] and not job.search.is_settled and model.unwritten():
        raise NextRoundError(job.search)
    if not (model.require_lock().hashes or model.is_published):
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER, f"{model.folder.uri} is incomplete: run `quantcal quantize`"
        )
    starts_engines = needs_engines(job, model)
    if starts_engines:
        _restore_rows(job)
    with (
        _metered(job) if starts_engines else nullcontext(),
        Launcher(ray_address, wait_for_nodes) as launcher,
    ):
        result = verify_checkpoint(job, model, launcher)
    model.output_dir.update_lock(model.run_id, damaged=result.damaged)
    job = judge_round(job, model, result)
    report = assemble_verified(job, model, result)
    if not result.failures:
        model.record_hashes(result.hashes)
        publish(job, report, model)
        return
    write_report(workspace.report_folder(plan), report)
    workspace.reject(plan)
    kind = _DamagedCheckpointError if result.damaged and model.may_rewrite else RejectedError
    raise kind(result.failures[0].cause, "; ".join(each.message for each in result.failures))


def _metered(job: JobContext) -> AbstractContextManager[None]:
    assert job.plan.verification
    on_gpus = job.plan.verification.baseline.device == "cuda"
    gpus = job.spec.verification_parallelism.tensor_parallel if on_gpus else 0
    return job.work.usage.metered(Stage.VERIFY, gpus, job.plan.recipe)


def _restore_rows(job: JobContext) -> None:
    """A job that has succeeded keeps no held-out rows, so measuring again needs them anew."""
    if ResultCache.open(job).rows():
        return
    if prepare_again(job).plan.verification != job.plan.verification:
        raise StageError(Cause.INVALID_DATASET, "the held-out rows are not those that were planned")
