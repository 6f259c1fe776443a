"""Plans a checkpoint's verification, and refuses settings with which it could not run."""

from collections.abc import Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.versions import version
from quantcal_worker.dataset.sample import token_digest
from quantcal_worker.engine.arguments import is_same_model
from quantcal_worker.engine.preflight import checked_arguments
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.tensor_parallel import split_problem
from quantcal_worker.plan.types import Baseline, Device, Plan, VerificationPlan
from quantcal_worker.planning.defaults import resolve_dtype, resolve_max_length
from quantcal_worker.planning.images import plan_images
from quantcal_worker.planning.rows import HeldOutRows
from quantcal_worker.planning.tasks import TaskRequests
from quantcal_worker.quantization.layout import Layout

_UNMEASURED_DRAFT = "the MTP layer is quantized and its tensors are counted, but it is not served"


def plan_verification(
    spec: Spec,
    layouts: Sequence[Layout],
    device: Device,
    rows: HeldOutRows | None,
    tasks: TaskRequests,
    *,
    draft: bool,
) -> VerificationPlan | None:
    """`layouts` has the checkpoint, if there is one, and any that a search may make of it."""
    if not (layouts and rows):
        if spec.verification.max_kl is not None:
            progress.warn("verification.maxKl has no effect: this job verifies no checkpoint")
        if spec.verification.tasks:
            progress.warn("verification.tasks has no effect: this job verifies no checkpoint")
        return None
    layout, source = layouts[0], layouts[0].source
    if draft and (reason := layout.format.why_draft_unloadable(source.config.family)):
        raise StageError(
            Cause.INVALID_SPEC,
            f"vLLM could not load the MTP layer: {reason}. Use compressed-tensors, or set "
            "calibration.mtp to disabled and serve the checkpoint without that layer",
        )
    if serving := spec.verification.serving:
        field = "verification.serving: inputLength + outputLength ="
        resolve_max_length(source.config, serving.input_length + serving.output_length, field)
    baseline = Baseline(
        method=1,
        version=version("vllm"),
        device=device,
        dtype=resolve_dtype(spec, source.config, device),
        tensor_parallel=spec.parallelism.tensor_parallel,
        expert_parallel=spec.parallelism.expert_parallel,
        draft=draft,
        args=checked_arguments(spec.engine.args, "engine.args"),
        rows=rows.origin,
        lengths=[len(sample) for sample in rows.samples],
        tokens=token_digest(rows.samples),
        images=plan_images(spec, source, rows.samples),
        longest_request=tasks.longest,
    )
    notes, starts = [*rows.notes, *tasks.notes], rows.shared_starts
    if of_images := sum(sample.image_tokens for sample in rows.samples):
        notes.append(
            f"{of_images:,} of the gate's {sum(baseline.lengths):,} tokens stand for images, and "
            "only the text is judged"
        )
    pairs = zip(rows.samples, starts, strict=True)
    if shared := sum(int((sample.tagged[:start] >= 0).sum()) for sample, start in pairs):
        notes.append(
            f"{shared:,} of the gate's {sum(baseline.lengths):,} tokens are not judged, since "
            "other rows start with them too, as with a system prompt"
        )
    if layout.plan.quantizes(source.config.draft_prefixes()) and not baseline.draft:
        notes.append(_UNMEASURED_DRAFT)
    for note in notes:
        progress.warn(note)
    return VerificationPlan(
        baseline=baseline,
        tensor_parallel=serving_size(spec, layouts),
        args=checked_arguments(spec.verification.args, "verification.args"),
        emulated=why_emulated(layout),
        shared_starts=starts,
        tasks=tasks.planned,
        notes=notes,
    )


def can_evaluate_source(plan: Plan, config: ModelConfig) -> bool:
    """Tells whether calibration's engine can stand in for one started for the gate's rows."""
    if not (plan.verification and plan.units):
        return False
    baseline = plan.verification.baseline
    longest = max(length for unit in plan.units for length in unit.lengths)
    if baseline.images and not plan.engine.images:
        reason = "only the held-out rows have images"
    elif not is_same_model(config, longest, baseline.longest):
        reason = "vLLM builds this model differently for the lengths of the two sets of rows"
    else:
        return True
    progress.warn(f"verification loads the source again, because {reason}")
    return False


def serving_size(spec: Spec, layouts: Sequence[Layout]) -> int:
    """Returns the tensor-parallel size at which verification serves the checkpoint."""
    plans = [layout.plan for layout in layouts]
    working = sorted(set.intersection(*(set(plan.tensor_parallel_sizes) for plan in plans)))
    if (asked := spec.verification.tensor_parallel) is None:
        return max(size for size in working if size <= spec.parallelism.tensor_parallel)
    if asked not in working:
        config = layouts[0].source.config.unquantized()
        plain = split_problem(config, asked, spec.parallelism.expert_parallel)
        obstacles = filter(None, (plan.tp_obstacles.get(asked) for plan in plans))
        why = next(obstacles, None) or f"it {plain or 'is too large'}"
        raise StageError(
            Cause.INVALID_PARALLELISM,
            f"verification.tensorParallel {asked} cannot serve the checkpoint: {why}. "
            f"These can: {', '.join(map(str, working))}",
        )
    return asked


def why_emulated(layout: Layout) -> str | None:
    unknown = layout.format.unknown_to_vllm(layout.plan)
    return f"vLLM has no loader for {unknown}" if unknown else None
