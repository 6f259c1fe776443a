"""Writes the checkpoint's shards. Whichever writer finds them all there publishes it."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker import progress
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.scales import Scales
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.errors import StageError
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.planner import open_planned_source


def quantize(spec: Spec, index: int | None = None) -> None:
    """With an index, writes that share of the shards, out of quantization.parallelism."""
    if spec.quantization is None:
        raise StageError(Cause.INVALID_SPEC, "the job has no `quantization`")
    writers = spec.quantization.parallelism
    if index is not None and index >= writers:
        raise StageError(Cause.INVALID_SPEC, f"the index must be below {writers}, not {index}")
    workspace = Workspace(spec)
    plan = workspace.load_plan()
    if not workspace.is_merged():
        raise StageError(Cause.STAGE_OUT_OF_ORDER, "there are no artifacts: run `quantcal merge`")

    source = open_planned_source(spec, plan)
    blueprint = Blueprint.draw(spec, spec.quantization, source)
    claim = blueprint.claim(plan.fingerprint)
    workspace.model.check_held(claim)
    present = workspace.model.folder.files(recursive=True)
    if present.keys() >= set(claim.files):
        progress.say("The checkpoint is already stored")
        return

    scales = Scales.load(workspace.calibration.folder)
    writer = Writer(blueprint, source, scales, workspace.model, claim)
    shards = blueprint.layout.shards
    mine = shards if index is None else shards[index::writers]
    todo = [shard for shard in mine if shard.file not in present]
    with progress.track("Quantizing files", len(mine), len(mine) - len(todo)) as advance:
        for shard in todo:
            writer.write_shard(shard)
            advance(1)
    if workspace.model.folder.files().keys() >= {shard.file for shard in shards}:
        writer.publish()
