"""Works out what `quantcal plan` shows: a job's size, its needs and its pods in a cluster."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from quantcal_api import pod_resources
from quantcal_api.base import ApiModel
from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_api.stages import STAGES, Stage, stages_of
from quantcal_worker.common.redact import printable
from quantcal_worker.common.sizes import format_size, parse_size
from quantcal_worker.planning.memory import footprints, usable_bytes
from quantcal_worker.quantization.search import MOST_ROUNDS
from quantcal_worker.stages.check import check, size_in_words, summarize

_FILES_NAMED = 4
_USUAL_GPU = "80Gi"


class Child(ApiModel):
    """The pods of one role in a Job or a RayCluster that the operator would create."""

    stage: Stage
    kind: str
    role: Role
    pods: int
    gpus_per_pod: int
    disk_bytes_per_pod: int


class DryRun(PlanSummary):
    gpus: int
    """The most GPUs that the job holds at once in a cluster."""
    weight_bytes_per_device: dict[str, int]
    """The weights that each device holds, of the source and of the checkpoint."""
    gpu_bytes: int
    """The memory of one GPU: `parallelism.gpuMemory`, or else that of an H100."""
    fewest_gpus: dict[str, int | None]
    """The smallest tensor-parallel size at which such GPUs hold each model's weights, if any."""
    dataset_files: dict[str, int]
    """The number of calibration samples from each file."""
    verification_tokens: int | None = None
    task_questions: dict[str, int] | None = None
    task_tokens: int | None = None
    """The most tokens that the tasks run through each model."""
    searched_modules: int | None = None
    bits_per_weight: float | None = None
    """With a search that has yet to choose, this is the least that it could choose."""
    refinement_tokens: int | None = None
    why_unrefined: str | None = None
    tensor_parallel_sizes: list[int] | None = None
    expert_parallel: bool
    notes: list[str]
    """The report's notes on what is skipped or stays in 16 bits."""
    children: list[Child]


def dry_run(spec: Spec) -> DryRun:
    job = check(spec, is_dry_run=True)
    summary, planned = summarize(job), job.plan.verification
    children = [child for stage in stages_of(spec) for child in _children(stage, spec, summary)]
    models = footprints(
        spec,
        job.plan,
        job.source,
        job.planned_layout,
        "cpu" if spec.engine.device == "cpu" else "cuda",
    )
    tasks = planned.tasks if planned else []
    gpu = parse_size(spec.parallelism.gpu_memory or _USUAL_GPU)
    return DryRun(
        **dict(summary),
        gpus=max(child.pods * child.gpus_per_pod for child in children),
        weight_bytes_per_device={model.name: model.per_device for model in models},
        gpu_bytes=gpu,
        fewest_gpus={
            model.name: min(model.sizes_within(usable_bytes(spec, gpu)), default=None)
            for model in models
            if spec.engine.device != "cpu"
        },
        dataset_files=job.dataset_files,
        verification_tokens=sum(planned.baseline.lengths) if planned else None,
        task_questions={task.name: task.questions for task in tasks} or None,
        task_tokens=sum(sum(task.chunks) for task in tasks) or None,
        searched_modules=job.plan.search and len(job.plan.search.modules),
        bits_per_weight=job.layout.bits_per_weight if job.planned_layout else None,
        refinement_tokens=job.plan.refinement and sum(job.plan.refinement.lengths),
        why_unrefined=job.plan.why_unrefined,
        tensor_parallel_sizes=job.layout.plan.tensor_parallel_sizes if job.planned_layout else None,
        expert_parallel=spec.parallelism.expert_parallel,
        notes=[
            *(job.layout.plan.notes if job.planned_layout else ()),
            *job.plan.notes,
            *job.tasks.notes,
        ],
        children=children,
    )


def describe(result: DryRun) -> str:
    facts = [f"{label + ':':<14}{printable(text)}" for label, text in _facts(result)]
    rows: list[tuple[Any, ...]] = [("Stage", "Child", "Role", "Pods", "GPUs each", "Disk each")]
    rows += [
        (c.stage, c.kind, c.role, c.pods, c.gpus_per_pod, _size(c.disk_bytes_per_pod))
        for c in result.children
    ]
    table = ["  {:<11}{:<12}{:<11}{:>4}{:>11}{:>11}".format(*row) for row in rows]
    return "\n".join([*facts, "", "In a cluster:", *table])


def _children(stage: Stage, spec: Spec, plan: PlanSummary) -> Iterator[Child]:
    if STAGES[stage].is_stored(plan):
        return
    own = pod_resources.topology_of(stage, spec, plan)
    counts = {own.job: own.shards or 1}
    if own.workers:
        counts |= {Role.HEAD: 1, own.workers: pod_resources.parallelism_of(spec, own.workers).hosts}
    for role, pods in counts.items():
        yield Child(
            stage=stage,
            kind="Job" if role is own.job else "RayCluster",
            role=role,
            pods=pods,
            gpus_per_pod=pod_resources.gpus(pod_resources.as_planned(spec, plan), role),
            disk_bytes_per_pod=pod_resources.cached_bytes(spec, role, plan),
        )


def _facts(result: DryRun) -> Iterator[tuple[str, str]]:
    if result.units:
        yield (
            "Calibration",
            size_in_words(result) + (", all stored already" if result.calibrated else ""),
        )
        yield "Rows", _files(result.dataset_files)
    if result.searched_modules:
        yield "Search", _search_cost(result)
    if result.refinement_tokens:
        places = {"cuda": "on a GPU", "cpu": "on the CPU", None: "stored already"}
        yield "Refinement", f"{result.refinement_tokens:,} tokens, {places[result.refines_on]}"
    elif result.checkpoint_bytes:
        yield "Refinement", "none" + (f", because {why}" if (why := result.why_unrefined) else "")
    if result.verification_tokens:
        stored = ", measured already" if result.measured else ""
        yield "Verification", f"{result.verification_tokens:,} tokens{stored}"
    if result.task_questions:
        each = ", ".join(f"{n:,} questions of {name}" for name, n in result.task_questions.items())
        yield "Tasks", f"{each}, in at most {result.task_tokens:,} tokens for each model"
    yield "GPUs", f"{result.gpus:,} at once" if result.gpus else "none"
    if weights := result.weight_bytes_per_device:
        each = " and ".join(f"{_size(size)} for the {name}" for name, size in weights.items())
        yield "Memory", f"{each}, in weights alone on each device"
    if fewest := result.fewest_gpus:
        needs = (f"{n or 'more than TP allows'} for the {name}" for name, n in fewest.items())
        yield "Fewest GPUs", f"{' and '.join(needs)}, with {_size(result.gpu_bytes)} each"
    yield "Source", _size(result.model_bytes)
    if result.checkpoint_bytes and result.tensor_parallel_sizes:
        sizes = ", ".join(map(str, result.tensor_parallel_sizes))
        if result.expert_parallel:
            sizes += " with expert parallelism"
        size, bits = _size(result.checkpoint_bytes), f"{result.bits_per_weight:.2f} bits a weight"
        if result.searched_modules and not result.search_round:
            size, bits = f"at most {size}", f"at least {bits}"
        yield "Checkpoint", f"{size}, which can be served at TP={sizes}"
        yield "Weights", bits
    yield "Fingerprint", result.fingerprint
    for note in result.notes:
        yield "Note", note


def _search_cost(result: DryRun) -> str:
    if result.search_round:
        return "chosen already"
    cost = "measured already"
    if result.search_tokens:
        cost = f"{result.search_tokens:,} tokens through the source"
        if result.tokens:
            cost += f" ({result.search_tokens / result.tokens:.1f} times calibration's)"
    return f"{result.searched_modules:,} modules, {cost}, and up to {MOST_ROUNDS} checkpoints"


def _files(files: dict[str, int]) -> str:
    each = [f"{count:,} from {PurePosixPath(uri).name}" for uri, count in sorted(files.items())]
    if more := each[_FILES_NAMED:]:
        each[_FILES_NAMED:] = [f"the rest from {len(more):,} more"]
    return ", ".join(each)


def _size(size: int) -> str:
    return format_size(size) if size else "-"
