"""The prepare stage checks the job, locks its output and stores its plan. It holds no GPU."""

from quantcal_api.spec import Spec
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common import progress
from quantcal_worker.common.sizes import format_size
from quantcal_worker.engine.devices import gpu_capability_here
from quantcal_worker.engine.gpu_capability import check_gpu_can_serve
from quantcal_worker.model.hashes import store_hashes
from quantcal_worker.plan.types import Device
from quantcal_worker.planning.planner import PlannedJob
from quantcal_worker.stages.check import check, has_to_write, size_in_words
from quantcal_worker.verification.result_cache import ResultCache
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.workspace import Workspace


def prepare(
    spec: Spec, *, engines_are_local: bool = False, quantizer: Device | None = None
) -> PlannedJob:
    """Runs the stage. The options are those of `plan_job`."""
    Workspace(spec).finish_switch()
    job = check(spec, engines_are_local=engines_are_local, quantizer=quantizer)
    plan = job.plan
    verifies_on_gpu = plan.verification and plan.verification.baseline.device == "cuda"
    if engines_are_local and verifies_on_gpu and not job.is_measured:
        check_gpu_can_serve(spec, plan, gpu_capability_here())
    if job.source.shared_cache:
        progress.say(f"Filling the model cache with {format_size(plan.model_bytes)}")
        job.source.fetch(weights=not spec.engine.dummy_weights)
    job.workspace.acquire(plan, job.locks)
    if spec.quantization:
        _warn_of_extra_files(ModelFolder.of(job))
    _store(job)
    if plan.why_unrefined:
        progress.say(f"The checkpoint will not be refined, because {plan.why_unrefined}")
    if spec.calibrates:
        progress.say(f"Planned {size_in_words(plan.summary)}")
    elif plan.reused:
        progress.say(f"Planned a checkpoint from the statistics in {spec.calibration.from_}")
    else:
        progress.say("Planned a checkpoint that needs no calibration")
    return job


def open_or_prepare_again(spec: Spec) -> JobContext:
    """Opens a job that writes a checkpoint.

    Format version 1 stored no hashes and no quantization plan, so such a job is prepared again.
    """
    job = JobContext.open(spec)
    is_current = job.plan.format_version > 1 and job.work.read_quantization_plan(
        job.quantization_key
    )
    return job if is_current else prepare_again(job)


def prepare_again(job: JobContext) -> JobContext:
    """Repeats `prepare` from a later stage, for the planned device and not this machine's."""
    spec, plan = job.spec, job.plan
    planned = plan.engine_settings or (plan.verification and plan.verification.baseline)
    engine = spec.engine.replace(device=planned.device) if planned else spec.engine
    # A later stage may go on with a replacement that `prepare` began, but never begins one.
    is_replacing = plan.format_version > 1 and bool(job.workspace.staged_outputs(plan))
    output = spec.output.replace(overwrite=is_replacing)
    quantizer = plan.refinement.device if plan.refinement else "cpu"
    prepared = prepare(spec.replace(engine=engine, output=output), quantizer=quantizer)
    plan = prepared.plan.replace(request=plan.request)
    again = JobContext(spec, plan, job.workspace)
    again.work.write_plan(plan)
    return again


def _store(job: PlannedJob) -> None:
    """Stores what later stages read. The plan comes last, so whoever finds it finds the rest."""
    plan = job.plan
    store_hashes(job.source, plan.source_files, job.workspace.source_hashes)
    # Prompts are private, so they are stored only for work that is still to do.
    if not job.workspace.is_merged(plan):
        job.work.write_samples(plan, job.samples)
        job.work.make_partials_folder()
    if plan.verification and not job.is_measured:
        ResultCache.open(job).write_rows(job.held_out, job.tasks.chunks)
    if plan.refinement and has_to_write(job):
        job.work.write_rows(plan.refinement, job.refinement_rows)
    if plan.search and not job.search:
        job.work.write_rows(plan.search, job.search_rows)
    if job.spec.quantization:
        job.work.write_quantization_plan(job.quantization_key, job.layout.plan)
    job.work.write_plan(plan)


def _warn_of_extra_files(model: ModelFolder) -> None:
    """Warns of what format version 1 published: every file in the source's folder."""
    extras = model.require_lock().extras
    if present := sorted(model.folder.files(recursive=True).keys() & set(extras)):
        progress.warn(
            f"{model.folder.uri} was published with {', '.join(present)}, which no loader needs: "
            "delete whatever is private"
        )
