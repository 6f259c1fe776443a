"""Checks a job and makes its plan. No engine starts, and nothing is written to the output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from quantcal_api.outcome import Cause
from quantcal_api.spec import KvQuantization, Quantization, Spec
from quantcal_api.stages import runs_model
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.versions import version
from quantcal_worker.dataset.hub import public_name
from quantcal_worker.dataset.sample import Sample, token_digest
from quantcal_worker.engine import environment, preflight
from quantcal_worker.engine.cuda_toolkit import check_toolkit
from quantcal_worker.engine.devices import resolve_device
from quantcal_worker.model.hashes import is_slow_to_hash
from quantcal_worker.model.identity import hash_source, model_identity, weights_digest
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import (
    CollectedStats,
    Device,
    EngineSettings,
    OutputKind,
    Plan,
    SideFiles,
    request_digest,
    search_goal,
)
from quantcal_worker.planning import legacy_outputs, memory, trials
from quantcal_worker.planning.defaults import calibrates_mtp, resolve_dtype
from quantcal_worker.planning.images import on_missing_images, plan_images
from quantcal_worker.planning.model_checks import check_model
from quantcal_worker.planning.refinement import Choice, choose_refinement
from quantcal_worker.planning.reuse import Reuse
from quantcal_worker.planning.rows import Rows, choose_rows, fitting_samples
from quantcal_worker.planning.search import check_candidates, plan_search
from quantcal_worker.planning.side_files import choose_side_files
from quantcal_worker.planning.tasks import TaskRequests, plan_tasks
from quantcal_worker.planning.units import plan_units
from quantcal_worker.planning.verification import can_evaluate_source, plan_verification
from quantcal_worker.quantization.build import build_plan
from quantcal_worker.quantization.candidates import Candidates
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.notes import (
    on_experts_products,
    on_planned_statistics,
    on_stored_statistics,
)
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.statistics import file_names
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.context import JobContext
from quantcal_worker.workspace.output_dir import OutputLock, is_same_run
from quantcal_worker.workspace.workspace import Workspace

UNHASHED = "unknown"


@dataclass(frozen=True)
class PlannedJob(JobContext):
    """The context of a job that has just been planned, with what `prepare` has yet to store."""

    source: SourceModel
    rows: Rows
    planned_layout: Layout | None
    """The checkpoint's layout before any search, or None if the job only calibrates."""
    refinement_rows: Sequence[Sample] = ()
    search_rows: Sequence[Sample] = ()
    tasks: TaskRequests = field(default_factory=TaskRequests)
    is_measured: bool = False
    """Whether every result that verification would start an engine for is stored already."""

    @cached_property
    def layout(self) -> Layout:
        assert self.planned_layout, "only a job with `quantization` has a layout"
        if not self.search:
            return self.planned_layout
        candidates = Candidates(self.spec, self.planned_layout, self.plan.coverage)
        return candidates.layout(self.search.rounds[-1].schemes)

    @property
    def samples(self) -> list[Sample]:
        return self.rows.calibration.encoded if self.rows.calibration else []

    @property
    def held_out(self) -> list[Sample]:
        return self.rows.held_out.samples if self.rows.held_out else []

    @property
    def dataset_files(self) -> dict[str, int]:
        """The number of calibration samples that came from each file."""
        return self.rows.calibration.files if self.rows.calibration else {}

    @cached_property
    def locks(self) -> dict[OutputKind, OutputLock]:
        """The lock that the job needs on each directory that it writes."""
        return {
            kind: self.workspace.new_lock(
                self.plan, kind, self.layout.files if kind == "model" else list(file_names.ALL)
            )
            for kind in self.workspace.outputs
        }


def plan_job(
    spec: Spec,
    *,
    engines_are_local: bool,
    is_dry_run: bool = False,
    quantizer: Device | None = None,
) -> PlannedJob:
    """Plans the job, or refuses it. `engines_are_local` says that vLLM will run on this machine.

    `quantizer` is the device that the quantize stage will have, if it is not the engines'.
    A dry run gets the fingerprint `UNHASHED` if it would take long, and nothing depends on it.
    """
    source, workspace = SourceModel(spec.model, spec.storage), Workspace(spec)
    workspace.check_folders(source)
    reuse = Reuse.open(spec, source, workspace.reused) if workspace.reused else None
    device = _set_up_device(spec, source, engines_are_local=engines_are_local)
    check_model(spec, source)
    tried = trials.check_source(spec, source) if trials.needs_trials(spec, source) else None

    collected = reuse.collected if reuse else _stats_to_collect(spec, source)
    side_files, layout = SideFiles(), None
    if spec.quantization:
        side_files = choose_side_files(spec, source)
        quantization = _plan_quantization(spec, spec.quantization, source, collected)
        layout = Layout(quantization, source, side_files.copied)
    layouts, candidates = [layout] if layout else [], None
    if layout and spec.quantization and spec.searches:
        candidates = Candidates(spec, layout, collected)
        check_candidates(spec.quantization, candidates)
        layouts += candidates.layouts.values()
    rows = reuse.choose_rows() if reuse else choose_rows(spec, source)
    draft = spec.verifies and calibrates_mtp(spec, source) if reuse else collected.mtp
    tasks = plan_tasks(spec, source)
    verification = plan_verification(spec, layouts, device, rows.held_out, tasks, draft=draft)
    samples = rows.calibration
    engine = None
    if samples:
        engine = _engine_settings(spec, source, layout, collected, device, samples.encoded)
    if reuse:
        for each in layouts:
            reuse.check_covers(each.plan)
    search = None
    if candidates and verification:
        longest = max(verification.baseline.lengths)
        search = plan_search(candidates, fitting_samples(spec, source, rows), longest)
    plan = Plan(
        request=request_digest(spec),
        commit=source.origin.commit,
        model_signature=None if spec.engine.dummy_weights else source.signature,
        model_bytes=source.size_bytes,
        side_files=side_files,
        engine_settings=engine,
        units=plan_units(spec, engine, samples.encoded) if engine and samples else [],
        tokens=token_digest(samples.encoded) if samples else "",
        row_digests=rows.digests if samples else None,
        skipped_rows=len(samples.skipped) if samples else 0,
        needed_sites=list(dict.fromkeys(s for each in layouts for s in each.plan.needed_sites)),
        coverage=collected,
        reused=reuse.digest if reuse else None,
        verification=verification,
        min_capability=max((each.plan.min_capability or 0 for each in layouts), default=0) or None,
        search=search and search.plan,
        notes=samples.notes + on_missing_images(spec, source, samples.encoded) if samples else [],
        public_dataset=public_name(spec.dataset.uri)
        if spec.dataset and samples and layout
        else None,
        fingerprint="",
        model_identity="",
    )
    plan = plan.replace(evaluates_source=can_evaluate_source(plan, source.config))
    if tried:
        plan = _with_notes(plan, trials.check_job(spec, source, plan, layout, tried))
    choice = choose_refinement(spec, layout, rows, quantizer or device)
    plan = plan.replace(why_unrefined=choice.why_not)
    if layout:
        plan = _with_checkpoint_notes(plan, layout, workspace.reused, choice)
    memory.check_fits(spec, plan, source, layout, on_this_cpu=engines_are_local and device == "cpu")

    planned = partial(
        PlannedJob,
        spec,
        workspace=workspace,
        source=source,
        rows=rows,
        planned_layout=layout,
        search_rows=search.rows if search else (),
        tasks=tasks,
    )
    # Hashing may read the whole model, so every refusal that can do without it comes first.
    has_results = reuse or any(pair.locks for pair in workspace.dirs.values())
    if is_dry_run and not has_results and is_slow_to_hash(source, workspace.source_hashes):
        plan = plan.replace(fingerprint=UNHASHED, refinement=choice.refinement)
        return planned(plan)
    plan = _with_digests(plan, spec, source, layout, workspace)
    if reuse:
        reuse.check_weights(plan)
    plain = legacy_outputs.recognize(plan, spec, source, workspace)
    if not choice.refinement or _keeps_unrefined(spec, plain, workspace):
        if choice.refinement:
            plain = plain.replace(why_unrefined="the output holds an unrefined one of this job")
        return planned(plain)
    recipe = digest(plan.recipe, choice.refinement.replace(device="cpu"))
    plan = plan.replace(refinement=choice.refinement, recipe=recipe)
    plan = legacy_outputs.recognize(plan, spec, source, workspace)
    return planned(plan, refinement_rows=choice.rows)


def _keeps_unrefined(spec: Spec, plain: Plan, workspace: Workspace) -> bool:
    """Tells whether the output has this job's checkpoint from a run that did not refine it."""
    if spec.quantization and spec.quantization.refine == "enabled":
        return False
    run_id, locks = workspace.run_id(plain, "model"), workspace.dirs["model"].locks
    return any(is_same_run(lock, run_id) and lock.state != "rejected" for lock in locks)


def _set_up_device(spec: Spec, source: SourceModel, *, engines_are_local: bool) -> Device:
    """Resolves the device, and configures vLLM for it before any check imports vLLM."""
    device = resolve_device(spec.engine.device)
    if runs_model(spec):
        environment.configure(device)
        if engines_are_local and device == "cuda":
            check_toolkit(source.config)
    return device


def _stats_to_collect(spec: Spec, source: SourceModel) -> CollectedStats:
    if not spec.calibrates:
        return CollectedStats("none", calibrates_mtp(spec, source), is_empty=True)
    return CollectedStats(spec.calibration.kv_cache.granularity, calibrates_mtp(spec, source))


def _plan_quantization(
    spec: Spec, quantization: Quantization, source: SourceModel, collected: CollectedStats
) -> QuantizationPlan:
    if spec.engine.dummy_weights:
        raise StageError(
            Cause.INVALID_SPEC,
            "the statistics of engine.dummyWeights would give a checkpoint wrong scales: "
            "remove `quantization` for a dry run",
        )
    if quantization.kv_cache:
        origin = spec.calibration.from_ or "this calibration"
        _check_kv_scales(quantization.kv_cache, collected, origin)
    plan = build_plan(quantization, source, collected, spec.parallelism.expert_parallel)
    for warning in plan.warnings:
        progress.warn(warning)
    return plan


def _check_kv_scales(asked: KvQuantization, collected: CollectedStats, origin: str) -> None:
    sides = {"k": (asked.k, asked.k_granularity), "v": (asked.v, asked.v_granularity)}
    for side, (scaling, granularity) in sides.items():
        if scaling == "static" and collected.kv_granularity == "none":
            raise StageError(
                Cause.INVALID_SPEC,
                f"quantization.kvCache needs {side}_cache ranges, and {origin} has none: remove "
                "it, or calibrate with a calibration.kvCache.granularity other than none",
            )
        if (scaling, granularity, collected.kv_granularity) == ("static", "per-head", "per-tensor"):
            raise StageError(
                Cause.INVALID_SPEC,
                f"quantization.kvCache.{side}Granularity is per-head, but {origin} has per-tensor "
                "ranges: remove it, or calibrate with calibration.kvCache.granularity: per-head",
            )


def _engine_settings(
    spec: Spec,
    source: SourceModel,
    layout: Layout | None,
    collected: CollectedStats,
    device: Device,
    samples: list[Sample],
) -> EngineSettings:
    return EngineSettings(
        version=version("vllm"),
        device=device,
        dtype=resolve_dtype(spec, source.config, device),
        tensor_parallel=spec.parallelism.tensor_parallel,
        expert_parallel=spec.parallelism.expert_parallel,
        max_batched_tokens=spec.engine.max_batched_tokens,
        dummy_weights=spec.engine.dummy_weights,
        observe_kv=collected.kv_granularity != "none",
        observe_channels=spec.calibration.collect == "all"
        or bool(layout and layout.plan.techniques),
        mtp=collected.mtp,
        args=preflight.checked_arguments(spec.engine.args, "engine.args"),
        images=plan_images(spec, source, samples),
    )


def notes_on_statistics(layout: Layout, plan: Plan, reused: Folder | None) -> list[str]:
    """Returns a note for each algorithm that the statistics are too thin for."""
    if not layout.plan.techniques:
        return []
    notes = list(on_experts_products(layout.plan))
    if reused:
        return [*notes, *on_stored_statistics(layout.plan, ChannelFile(reused))]
    return [*notes, *on_planned_statistics(layout.plan, plan, layout.weights.tensors)]


def _with_checkpoint_notes(
    plan: Plan, layout: Layout, reused: Folder | None, choice: Choice
) -> Plan:
    notes = []
    if not choice.refinement:  # Refinement takes its own Hessians.
        notes = notes_on_statistics(layout, plan, reused)
    if plan.verification and plan.verification.emulated:
        notes.append(f"the checkpoint is emulated, and not served: {plan.verification.emulated}")
    return _with_notes(plan, notes)


def _with_notes(plan: Plan, notes: list[str]) -> Plan:
    for note in notes:
        progress.warn(note)
    return plan.replace(notes=[*plan.notes, *notes])


def _with_digests(
    plan: Plan, spec: Spec, source: SourceModel, layout: Layout | None, workspace: Workspace
) -> Plan:
    """Hashes the model's files, and gives the plan its fingerprint and its recipe."""
    hashes = hash_source(spec, source, plan.side_files.copied, workspace.source_hashes)
    identity, recipe = model_identity(spec, source, hashes), ""
    if spec.quantization and layout:
        recipe = digest(
            spec.calibration,
            spec.quantization.replace(parallelism=1),
            {name: hashes[name].sha256 for name in plan.side_files.copied},
            # Like any default, a first version is left out, so that stored recipes stay valid.
            *(each for each in sorted(layout.plan.algorithm_versions.items()) if each[1] > 1),
            *([plan.search, *search_goal(spec)] if plan.search else ()),
        )
    return plan.replace(
        fingerprint=plan.fingerprint_for(identity),
        recipe=recipe,
        model_identity=identity,
        model_weights=weights_digest(source, hashes),
        source_files=hashes,
    )
