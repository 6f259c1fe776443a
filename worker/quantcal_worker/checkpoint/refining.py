"""Writes the shards of a refined checkpoint, segment by segment.

Each segment starts from the source's hidden states, so its bytes do not depend on who wrote the
others. A writer reaches them by running the source's earlier layers once.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

import torch

from quantcal_api.outcome import Cause
from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.checkpoint.conversion import LayerConverter
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.sample import TokenIds
from quantcal_worker.plan.types import Refinement
from quantcal_worker.quantization.layout import Layout, Shard


def segments_of(layout: Layout, refinement: Refinement) -> list[list[Shard]]:
    return [layout.shards[a:b] for a, b in pairwise([*refinement.segments, len(layout.shards)])]


def files_to_rewrite(old: Layout, new: Layout, refinement: Refinement | None) -> list[str]:
    """Returns the files whose bytes change with the schemes, but for the config and the index."""
    changed = {a.file for a, b in zip(old.shards, new.shards, strict=True) if a != b}
    if refinement:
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

    wanted = {shard.file for shard in shards}
    steps = _steps(segments_of(writer.layout, refinement), wanted)

    def prepare(step: _Step) -> list[LayerConverter]:
        return [writer.converter(layer, compute, is_refined=True) for layer in step.shard.layers]

    def refined() -> Iterator[tuple[Shard, list[LayerConverter]]]:
        layers = (layer for step in steps for layer in step.shard.layers)
        refiner = Refiner(writer.layout, layers, rows, compute.device)
        for step, converters in zip(steps, compute.aside(prepare, steps, most=2), strict=True):
            if step.starts_segment:
                refiner.restart()
            with compute.exclusively():
                for layer, converter in zip(step.shard.layers, converters, strict=True):
                    fold = converter.smoothing.folded
                    if step.is_refined:
                        converter.refined = refiner.refine(layer, fold, converter.input_rule)
                    else:
                        refiner.skip(layer, fold)
            if step.shard.file in wanted:
                yield step.shard, converters

    def store(result: tuple[Shard, list[LayerConverter]]) -> Shard:
        writer.write_converted(*result)
        return result[0]

    try:
        yield from compute.aside(store, refined(), most=1)
    except torch.OutOfMemoryError as error:
        raise StageError(
            Cause.OUT_OF_GPU_MEMORY,
            "one layer does not fit on this GPU to be refined: give pods.quantize a larger GPU, or "
            "set quantization.refine to disabled",
        ) from error


class _Step(NamedTuple):
    shard: Shard
    starts_segment: bool
    is_refined: bool
    """A stored shard is refined again only if a later one must make up for its errors."""


def _steps(segments: Sequence[Sequence[Shard]], wanted: Collection[str]) -> list[_Step]:
    steps = [
        _Step(shard, index == 0, any(each.file in wanted for each in segment[index:]))
        for segment in segments
        for index, shard in enumerate(segment)
    ]
    while not steps[-1].is_refined:
        steps.pop()
    return steps
