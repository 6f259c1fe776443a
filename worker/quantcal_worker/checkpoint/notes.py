"""What a job's author may not expect of the checkpoint, said before any GPU is held."""

from collections.abc import Iterator

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.blueprint import Blueprint


def notes_on(blueprint: Blueprint) -> Iterator[str]:
    config, tensors = blueprint.source.config, blueprint.inventory.tensors
    quantized = [group.name for group in blueprint.selection.groups]

    for rule in blueprint.selection.idle_rules:
        yield f"quantization.ignore: {rule} matches no linear module"
    if blueprint.scheme == "int8-static" and any(map(modules.experts_of, quantized)):
        yield "the loader cannot serve static INT8 experts, so their inputs are dynamic"

    sections = (section for shard in blueprint.shards for section in shard.sections)
    if blueprint.refinements.smoothing and not any(section.folds for section in sections):
        yield f"nothing is smoothed: no safe place is known in {config.model_type}"

    drafts = config.draft_prefixes()
    has_draft = any(name.startswith(drafts) for name in tensors)
    if has_draft and not any(name.startswith(drafts) for name in quantized):
        yield "the MTP layer keeps its 16-bit weights"
    blocks = sum(name.endswith(".self_attn.o_proj.weight") for name in tensors)
    if 0 < len(dict(blueprint.caches)) < blocks:
        yield "the MTP layer is not calibrated, and gets no KV scales"

    if lost := [size for size, obstacle in blueprint.obstacles.items() if obstacle]:
        sizes, why = " or ".join(map(str, lost)), blueprint.obstacles[lost[0]]
        yield f"TP={sizes} cannot serve the checkpoint. At {lost[0]}, {why}"
