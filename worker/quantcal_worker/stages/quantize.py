"""Writes the checkpoint's shards. Whichever writer finds them all there writes the rest.

Only a job that turns verification off is published here.
"""

from collections.abc import Iterator, Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.stages import Stage
from quantcal_worker.checkpoint.compute_device import ComputeDevice, open_compute_device
from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.checkpoint.refining import segments_of, write_refined
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.devices import check_driver_here, why_too_old
from quantcal_worker.quantization.algorithms import ALGORITHMS
from quantcal_worker.quantization.layout import Shard
from quantcal_worker.quantization.notes import on_missing_channels
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.report.assemble import assemble
from quantcal_worker.stages.prepare import open_or_prepare_again
from quantcal_worker.stages.publish import publish
from quantcal_worker.statistics.channel_file import ChannelFile
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.workspace.context import JobContext


def quantize(spec: Spec, index: int | None = None, *, gpu_is_optional: bool = False) -> None:
    """Writes all shards, or those of writer number `index` out of quantization.parallelism.

    `gpu_is_optional` says that the job's GPUs are elsewhere, so an old driver here does not end it.
    """
    share = _share_of(spec, index)
    if not gpu_is_optional:
        check_driver_here(spec.engine.device)
    elif spec.engine.device != "cpu" and (why := why_too_old()):
        progress.warn(f"{why}. The checkpoint is quantized on the CPU")
    job = open_or_prepare_again(spec)
    if spec.searches and not job.search:
        raise StageError(Cause.STAGE_OUT_OF_ORDER, "no schemes are chosen: run `quantcal search`")
    was_staged = job.workspace.staged_outputs(job.plan)
    try:
        _quantize(job, share)
    except (FileNotFoundError, StageError):
        if spec.verifies or not was_staged or job.workspace.staged_outputs(job.plan):
            raise
        # Another writer finished first, and moved the staged files from under this one.
        job.workspace.finish_switch()
        _quantize(job, share=slice(0))  # No shard is left to write, but the job must end.


def _share_of(spec: Spec, index: int | None) -> slice:
    if spec.quantization is None:
        raise StageError(Cause.INVALID_SPEC, "the job has no `quantization`")
    writers = spec.quantization.parallelism
    if index is not None and index >= writers:
        raise StageError(Cause.INVALID_SPEC, f"the index must be below {writers}, not {index}")
    return slice(None) if index is None else slice(index, None, writers)


def _quantize(job: JobContext, share: slice) -> None:
    model = ModelFolder.open(job)
    if model.may_rewrite and (damaged := model.require_lock().damaged):
        progress.warn(f"{damaged[0]} is damaged, and is written again")
        model.delete_for_rewrite(damaged)
    if unwritten := model.unwritten():
        _check_algorithm_versions(job.layout.plan)
        # The checkpoint was whole once, so its config.json and its hashes no longer hold.
        if model.is_published or model.require_lock().hashes.keys() & set(unwritten):
            model.delete_for_rewrite(unwritten)
        _write(job, model, _shards_of(job, share))
        if model.unwritten():
            return  # The writer that finishes last does the rest.
    else:
        progress.say("The checkpoint is already stored")
    model.record_hashes()
    if not job.spec.verifies:
        publish(job, assemble(job, model), model)


def _check_algorithm_versions(plan: QuantizationPlan) -> None:
    for name, planned in plan.algorithm_versions.items():
        if name not in ALGORITHMS or planned != ALGORITHMS[name].VERSION:
            raise StageError(
                Cause.STAGE_OUT_OF_ORDER,
                f"the checkpoint was planned for version {planned} of {name}, which this quantcal "
                "does not have: run `quantcal prepare --overwrite` to write all of it anew",
            )


def _write(job: JobContext, model: ModelFolder, own_shards: Sequence[Shard]) -> None:
    """Writes this writer's shards, and the other files too if no shard is missing then."""
    statistics = job.workspace.statistics(job.plan)
    channels = ChannelFile(statistics)
    if not job.plan.reused:
        for note in on_missing_channels(job.layout.plan, channels):
            progress.warn(note)
    writer = Writer(job.layout, Ranges.load(statistics), channels, model)
    # In a cluster the device is cuda for vLLM's sake, though this pod may have none.
    with (
        open_compute_device(allow_gpu=job.spec.engine.device != "cpu") as compute,
        job.work.usage.metered(
            Stage.QUANTIZE,
            1 if compute.device.type == "cuda" else 0,
            job.plan.recipe,
            lambda: compute.busy_seconds,
        ),
    ):
        label, todo = f"Quantizing files on {compute.device}", _unwritten(model, own_shards)
        with progress.track(label, len(own_shards), len(own_shards) - len(todo)) as advance:
            for _ in _write_shards(job, writer, todo, compute):
                advance(1)
        present, left = model.folder.files(), _unwritten(model, job.layout.shards)
        if any(shard.file not in present for shard in left):
            return
        # Another writer's file may have been damaged since, and that writer has gone.
        list(_write_shards(job, writer, left, compute))
    # The source and the statistics were read by byte offset, so neither may have changed since.
    job.open_source()
    job.workspace.statistics(job.plan)
    writer.finish()


def _write_shards(
    job: JobContext, writer: Writer, shards: Sequence[Shard], compute: ComputeDevice
) -> Iterator[Shard]:
    if not (shards and (refinement := job.plan.refinement)):
        return writer.write_shards(shards, compute)
    if refinement.device == "cuda" and compute.device.type != "cuda":
        raise StageError(
            Cause.CUDA_UNAVAILABLE,
            "the checkpoint was planned to be refined on a GPU, and this machine has none. Run the "
            "stage where there is one, or set quantization.refine to disabled",
        )
    return write_refined(writer, refinement, job.work.read_rows(refinement), shards, compute)


def _shards_of(job: JobContext, share: slice) -> list[Shard]:
    """A refining writer takes neighbouring segments, as it must run all layers before its last."""
    if not (job.plan.refinement and share.step):
        return job.layout.shards[share]
    segments = segments_of(job.layout, job.plan.refinement)
    first, last = (len(segments) * index // share.step for index in (share.start, share.start + 1))
    return [shard for segment in segments[first:last] for shard in segment]


def _unwritten(model: ModelFolder, shards: Sequence[Shard]) -> list[Shard]:
    files = model.unwritten()
    return [shard for shard in shards if shard.file in files]
