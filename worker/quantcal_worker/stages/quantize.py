"""Writes the checkpoint's shards. Whichever writer finds them all there writes the rest.

Only a job that turns verification off is published here.
"""

from collections.abc import Sequence

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.status import Stage
from quantcal_worker import progress
from quantcal_worker.checkpoint.layout import Shard
from quantcal_worker.checkpoint.processor import open_processor
from quantcal_worker.checkpoint.publishing import ModelFolder
from quantcal_worker.checkpoint.scales import Scales
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.errors import StageError
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.identity import open_planned_source
from quantcal_worker.planning.plan import Plan
from quantcal_worker.report.assemble import assemble
from quantcal_worker.report.files import write_report
from quantcal_worker.statistics.channel_file import ChannelFile


def quantize(spec: Spec, index: int | None = None) -> None:
    """With an index, writes that share of the shards, out of quantization.parallelism."""
    if spec.quantization is None:
        raise StageError(Cause.INVALID_SPEC, "the job has no `quantization`")
    writers = spec.quantization.parallelism
    if index is not None and index >= writers:
        raise StageError(Cause.INVALID_SPEC, f"the index must be below {writers}, not {index}")
    plan = Workspace(spec).load_plan()
    model = ModelFolder.open(spec, plan)
    if model.unwritten:
        shards = model.blueprint.shards
        _write(spec, plan, model, shards if index is None else shards[index::writers])
    else:
        progress.say("The checkpoint is already stored")
    if not spec.verifies and not model.unwritten:
        write_report(spec, assemble(spec, plan, model.blueprint))
        model.publish()


def _write(spec: Spec, plan: Plan, model: ModelFolder, mine: Sequence[Shard]) -> None:
    blueprint, workspace = model.blueprint, Workspace(spec)
    statistics, folder = workspace.statistics(plan), workspace.model.folder
    channels = ChannelFile(statistics)
    if plain := [site for site in blueprint.refined_sites if site not in channels]:
        progress.warn(
            f"{len(plain)} of {len(blueprint.refined_sites)} inputs have no channel statistics, "
            f"such as that of {plain[0]}: their modules are rounded to nearest"
        )
    writer = Writer(blueprint, Scales.load(statistics), channels, model)
    present = folder.files()
    todo = [shard for shard in mine if shard.file not in present]
    usage = workspace.work(plan.fingerprint).usage
    # In a cluster the device is cuda for vLLM's sake, though this pod may have none.
    with (
        open_processor(allow_gpu=spec.engine.device != "cpu") as processor,
        usage.metered(Stage.QUANTIZE, int(processor.device.type == "cuda"), blueprint.recipe),
    ):
        label = f"Quantizing files on {processor.device}"
        with progress.track(label, len(mine), len(mine) - len(todo)) as advance:
            for _ in writer.write_shards(todo, processor):
                advance(1)
    if folder.files().keys() >= {shard.file for shard in blueprint.shards}:
        # Both were read by byte offset, for as long as this has run.
        open_planned_source(spec, plan)
        workspace.statistics(plan)
        writer.finish()
