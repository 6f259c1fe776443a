"""Writes the shards of a refined checkpoint, segment by segment.

Each segment starts from the source's hidden states, so its bytes do not depend on who wrote the
others. A writer reaches them by running the source's earlier layers once.
"""

from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise

from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.dataset.sample import TokenIds
from quantcal_worker.plan.types import Refinement
from quantcal_worker.quantization.layout import Layout, Shard


def segments_of(layout: Layout, refinement: Refinement) -> list[list[Shard]]:
    return [layout.shards[a:b] for a, b in pairwise([*refinement.segments, len(layout.shards)])]


def files_to_rewrite(old: Layout, new: Layout, refinement: Refinement | None) -> list[str]:
    """Returns the files whose bytes change with the schemes, but for the config and the index."""
    changed = {a.file for a, b in zip(old.shards, new.shards, strict=True) if a != b}
    if refinement and refinement.corrects:
        # The rest of a segment has made up for the errors of a shard's old schemes.
        for segment in segments_of(new, refinement):
            changed.update(dropwhile(lambda f: f not in changed, [each.file for each in segment]))
    return [*sorted(changed), *new.documents]


def write_refined(
    writer: Writer,
    refinement: Refinement,
    rows: Sequence[TokenIds],
    shards: Sequence[Shard],
    compute: ComputeDevice,
) -> Iterator[Shard]:
    """Yields each of `shards` once it is stored."""
    # This imports transformers' models, which takes seconds.
    from quantcal_worker.refinement.refiner import Refiner

    left = {shard.file for shard in shards}
    refiner = Refiner(writer.layout, rows, compute.device, corrects=refinement.corrects)
    for segment in segments_of(writer.layout, refinement):
        refiner.restart()
        for index, shard in enumerate(segment):
            if not left:
                return
            # A stored shard is refined again only if a later one must make up for its errors.
            affected = segment[index:] if refinement.corrects else [shard]
            is_refined = any(each.file in left for each in affected)
            converters = [
                writer.converter(layer, compute, is_refined=True) for layer in shard.layers
            ]
            with compute.exclusively():
                for layer, converter in zip(shard.layers, converters, strict=True):
                    if is_refined:
                        converter.refined = refiner.refine(
                            layer, converter.smoothing.folded, converter.input_rule
                        )
                    else:
                        refiner.skip(layer, converter.smoothing.folded)
            if shard.file in left:
                writer.write_converted(shard, converters)
                left.remove(shard.file)
                yield shard
