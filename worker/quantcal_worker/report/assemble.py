"""Fills a job's report from its stored results. The job's last stage does this."""

from collections.abc import Sequence

from quantcal_api import locations
from quantcal_api.schemes import UNQUANTIZED
from quantcal_api.stages import Stage
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.common.versions import version
from quantcal_worker.metrics.predictions import SAMPLED, TOP_K
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.names import natural_order, whole_module
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.notes import on_missing_channels
from quantcal_worker.report.calibration import read_figures
from quantcal_worker.report.contents import Advice, Checkpoint, Methodology, Report, StageUsage
from quantcal_worker.report.search import search_figures, suggest_search
from quantcal_worker.report.serve_command import serve_command
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.verification.eval_run import EvalRun
from quantcal_worker.verification.evaluations.block_errors import BlockErrors
from quantcal_worker.verification.evaluations.held_out import HeldOutAccuracy
from quantcal_worker.verification.evaluations.loaded_scales import LoadedScales
from quantcal_worker.verification.evaluations.serving_speed import ServingSpeed
from quantcal_worker.verification.evaluations.task_scores import TaskScores
from quantcal_worker.verification.result import VerificationResult
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.usage import UsageRecord, idle_gpu_seconds


def assemble(job: JobContext, model: ModelFolder | None = None) -> Report:
    """Returns the report of a job that verifies nothing, with the URIs of its published outputs."""
    spec, plan, workspace = job.spec, job.plan, job.workspace
    statistics = workspace.statistics(plan)
    figures = None
    if statistics and (uri := locations.statistics_uri(spec)):
        figures = read_figures(statistics, spec.calibration.kv_cache.search)
        figures = figures.replace(uri=uri.rstrip("/"))
    report = Report(
        model=spec.model.uri,
        source_bytes=plan.model_bytes,
        fingerprint=plan.fingerprint,
        versions={name: version(name) for name in ("quantcal", "vllm")},
        stages=_by_stage(job.work.usage.records(plan.recipe)),
        notes=plan.notes,
        calibration=figures,
    )
    if not (model and spec.quantization):
        return report
    layout, lock = model.layout, model.require_lock()
    checkpoint = Checkpoint(
        uri=workspace.dirs["model"].live.folder.uri,
        scheme=spec.quantization.scheme,
        format=spec.quantization.format,
        bytes=layout.size_bytes,
        bits_per_weight=layout.bits_per_weight,
        schemes=_mixed_schemes(layout),
        published=True,
        tensor_parallel=layout.plan.tp_obstacles,
        expert_parallel=spec.parallelism.expert_parallel,
        left_out=[
            name for name in plan.side_files.left_out if name not in lock.files + lock.extras
        ],
    )
    notes = [*layout.plan.notes, *plan.notes]
    if not plan.reused:
        notes += on_missing_channels(layout.plan, ChannelFile(statistics))
    return report.replace(
        checkpoint=checkpoint, advice=Advice(serve=serve_command(job)), notes=notes
    )


def assemble_verified(job: JobContext, model: ModelFolder, result: VerificationResult) -> Report:
    assert job.plan.verification
    report = assemble(job, model)
    report = report.replace(
        passed=not result.failures,
        served=bool(result.run and not result.run.emulated),
        failures=result.failures,
        search=job.search and search_figures(job.search),
        notes=[*job.plan.verification.notes, *report.notes, *result.notes],
    )
    if result.run:
        report = _with_results(report, result, result.run)
    if result.is_sound and result.overshoot > 1:
        search, notes = suggest_search(job)
        report = report.replace(
            advice=report.advice.replace(search=search), notes=[*report.notes, *notes]
        )
    return _as_rejected(report, job, model) if result.failures else report


def _mixed_schemes(layout: Layout) -> dict[str, str]:
    own = {whole_module(name): module.preset for name, module in layout.plan.modules.items()}
    names = sorted(layout.module_weights, key=natural_order)
    schemes = {name: own.get(name, UNQUANTIZED) for name in names}
    return schemes if len(set(schemes.values())) > 1 else {}


def _with_results(report: Report, result: VerificationResult, run: EvalRun) -> Report:
    """Puts each evaluation's result in its field."""
    scales, blocks = result.of(LoadedScales), result.of(BlockErrors)
    accuracies, tasks = result.of(HeldOutAccuracy), result.of(TaskScores)
    assert scales and blocks and accuracies  # noqa: PT018
    return report.replace(
        **dict(accuracies.by_predictor["model"] or {}) | {"served": report.served},
        draft=accuracies.by_predictor.get("draft"),
        draft_acceptance=accuracies.draft_acceptance,
        tasks=TaskScores(run).with_limits(tasks) if tasks else [],
        method=_methodology(run, result.input_rounding, scales.count),
        losses=blocks.shares,
        serving=result.of(ServingSpeed),
    )


def _methodology(run: EvalRun, input_rounding: str | None, scales_read: int) -> Methodology:
    baseline, limits = run.planned.baseline, run.job.spec.limits
    return Methodology(
        rows=baseline.rows,
        samples=len(baseline.lengths),
        tokens=sum(baseline.lengths),
        top_k=TOP_K,
        sampled=SAMPLED,
        device=baseline.device,
        source_tensor_parallel=baseline.tensor_parallel,
        tensor_parallel=run.tensor_parallel,
        emulated=run.emulated,
        input_rounding=input_rounding,
        fp8_cache=bool(run.job.layout.plan.kv_cache),
        scales_read=scales_read,
        max_kl=limits.max_kl,
        max_perplexity_increase=limits.max_perplexity_increase,
    )


def _as_rejected(report: Report, job: JobContext, model: ModelFolder) -> Report:
    """Points the report at the files where they stay, since this job publishes nothing."""
    assert report.checkpoint
    notes = []
    if model.is_published:
        notes = [f"an earlier job published this checkpoint: deleting {CONFIG} withdraws it"]
    elif model.is_staged:
        notes = [f"{locations.model_uri(job.spec.output)} still holds the earlier checkpoint"]
    calibration, statistics = report.calibration, job.workspace.statistics(job.plan)
    if calibration and statistics:
        calibration = calibration.replace(uri=statistics.uri)
    return report.replace(
        checkpoint=report.checkpoint.replace(uri=model.folder.uri, published=model.is_published),
        calibration=calibration,
        notes=[*notes, *report.notes],
    )


def _by_stage(records: Sequence[UsageRecord]) -> list[StageUsage]:
    return [
        StageUsage(
            stage=stage,
            seconds=sum(usage.seconds for usage in own),
            gpu_seconds=sum(usage.seconds * usage.gpus for usage in own),
            idle_gpu_seconds=idle_gpu_seconds(own),
        )
        for stage in Stage
        if (own := [usage for usage in records if usage.stage is stage])
    ]
