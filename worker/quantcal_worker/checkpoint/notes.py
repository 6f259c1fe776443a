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

    if blueprint.refinements.smoothing and not blueprint.folds:
        yield f"nothing is smoothed: no safe place is known in {config.model_type}"

    drafts = config.draft_prefixes()
    has_draft = any(name.startswith(drafts) for name in tensors)
    if has_draft and not blueprint.quantizes_draft:
        yield "the MTP layer keeps its 16-bit weights"
    if 0 < len(dict(blueprint.caches)) < len(modules.attention_blocks(tensors)):
        yield "the MTP layer is not calibrated, and gets no KV scales"

    if lost := [size for size, obstacle in blueprint.obstacles.items() if obstacle]:
        sizes, why = " or ".join(map(str, lost)), blueprint.obstacles[lost[0]]
        yield f"TP={sizes} cannot serve the checkpoint. At {lost[0]}, {why}"
