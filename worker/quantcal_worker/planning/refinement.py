"""Decides whether a job's checkpoint is refined, on which rows, and in which segments."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Final

from quantcal_api.locations import NO_QUANTIZE_GPU_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.pod_resources import keeps_quantize_off_gpus
from quantcal_api.schemes import PRESETS
from quantcal_api.spec import Quantization, Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.packing import pack
from quantcal_worker.common.sizes import format_size, parse_size
from quantcal_worker.dataset.sample import Sample, token_digest
from quantcal_worker.model.names import split_model_layer
from quantcal_worker.plan.types import Device, Refinement
from quantcal_worker.planning.rows import Rows, fitting_samples
from quantcal_worker.quantization.algorithms.gptq import ENOUGH_TOKENS
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.refinement.solver import HESSIAN_VALUES

MOST_TOKENS: Final = 2**17
_ROW_TOKENS: Final = 2048
"""A longer row is cut into pieces, since some families' attention holds the square of this."""
_SEGMENT_LAYERS: Final = 8
"""A segment forgets the errors before it. At this length that costs a few percent of the KL."""
_SMALL_MODEL: Final = 2**28
"""A CPU refines so many weights in minutes."""
_SMALL_GPU: Final = 22 * 2**30
_LEFT_BY_AUTO: Final = frozenset({"w8a16", "fp8-block"})
"""The first loses next to nothing, and the second's gain has not been measured."""


@dataclass(frozen=True)
class Choice:
    refinement: Refinement | None = None
    rows: Sequence[Sample] = ()
    why_not: str | None = None
    """Why `auto` does not refine a scheme that would gain by it."""


def is_wanted(quantization: Quantization) -> bool:
    if quantization.refine != "auto":
        return quantization.refine == "enabled"
    can_gain = quantization.error_feedback and not FORMATS[quantization.format].ROUNDS_TO_NEAREST
    return can_gain and not _LEFT_BY_AUTO.issuperset(quantization.schemes)


def choose_refinement(spec: Spec, layout: Layout | None, rows: Rows, device: Device) -> Choice:
    """`device` is the one that the quantize stage can have."""
    if not (spec.quantization and layout and is_wanted(spec.quantization)):
        return Choice()
    is_asked = spec.quantization.refine == "enabled"
    if keeps_quantize_off_gpus(spec) or NO_QUANTIZE_GPU_VARIABLE in os.environ:
        device = "cpu"
    try:
        samples = fitting_samples(spec, layout.source, rows)
    except StageError as error:
        if is_asked or error.cause is not Cause.INVALID_DATASET:
            raise
        return Choice(why_not=str(error))  # Nothing else in the job needs that dataset.
    pieces = next(pack(_pieces(samples), len, _token_budget(spec.quantization, device)), [])
    doubts = () if is_asked else _doubts(spec, layout, samples, sum(map(len, pieces)), device)
    obstacle = next(iter(doubts), None) or _obstacle(spec, layout, pieces)
    if obstacle and is_asked:
        raise StageError(Cause.INVALID_SPEC, f"quantization.refine is enabled, but {obstacle}")
    if obstacle:
        return Choice(why_not=obstacle)
    refinement = Refinement(
        method=3,
        device=device,
        lengths=list(map(len, pieces)),
        tokens=token_digest(pieces),
        segments=_segments(layout),
    )
    return Choice(refinement, pieces)


def _token_budget(quantization: Quantization, device: Device) -> int:
    """Beside their inputs, 8-bit weights cause little of the error, so they get less time."""
    bits = min(PRESETS[name].scheme.weights.dtype.num_bits for name in quantization.schemes)
    return MOST_TOKENS if device == "cuda" and bits < 8 else MOST_TOKENS // 4


def _pieces(samples: Sequence[Sample]) -> Iterator[Sample]:
    """Yields the start of every row before the rest of any, so that a budget covers many rows."""
    texts = [sample.text_ids for sample in samples]
    for start in range(0, max(map(len, texts), default=0), _ROW_TOKENS):
        yield from (Sample(ids[start : start + _ROW_TOKENS]) for ids in texts if len(ids) > start)


def _doubts(
    spec: Spec, layout: Layout, samples: Sequence[Sample], tokens: int, device: Device
) -> Iterator[str]:
    """Yields the reasons for which refining on so many tokens may not be worth it."""
    if sum(map(len, samples)) < ENOUGH_TOKENS:
        yield f"that needs a dataset of {ENOUGH_TOKENS:,} tokens"
    if any(sample.spans for sample in samples):
        yield "it would see only the text of the rows, and not their images"
    if not layout.source.config.is_tested_architecture:
        yield "the model's class is not a tested one"
    tensors, plan = layout.weights.tensors, layout.plan
    shapes = [tensors[f"{member}.weight"].shape for member in plan.members_of(plan.modules)]
    if device == "cpu" and sum(map(math.prod, shapes)) > _SMALL_MODEL:
        yield "the quantize stage has no GPU, and a CPU would take hours"
    if device == "cuda" and (needed := _device_bytes(layout, tokens)) > _gpu_bytes(spec, layout):
        size = format_size(needed)
        yield f"one layer needs {size} of a GPU, and parallelism.gpuMemory does not promise that"


def _gpu_bytes(spec: Spec, layout: Layout) -> int:
    """If the job does not say, a GPU is small, or just holds its share of the calibrated model."""
    if stated := spec.parallelism.gpu_memory:
        return parse_size(stated)
    source = sum(each.size for each in layout.weights.tensors.values()) if spec.calibrates else 0
    return max(_SMALL_GPU, source // spec.parallelism.tensor_parallel)


def _device_bytes(layout: Layout, tokens: int) -> int:
    """Counts a layer in 16 bits, two quantized, and eight copies of the states and the Hessians."""
    tensors, plan = layout.weights.tensors, layout.plan
    largest = max(
        sum(math.prod(tensors[name].shape) for name in layer.tensors if name in tensors)
        for shard in layout.shards
        for layer in shard.layers
        if layer.modules
    )
    states = tokens * (layout.source.config.number("hidden_size") or 0)
    widest = max(tensors[f"{name}.weight"].shape[1] for name in plan.members_of(plan.modules))
    hessians = max(widest**2, HESSIAN_VALUES["cuda"] if layout.source.config.experts else 0)
    return int(4.25 * largest) + 8 * (2 * states + 4 * hessians)


def _obstacle(spec: Spec, layout: Layout, pieces: Sequence[Sample]) -> str | None:
    # This imports transformers' models, which takes seconds.
    from quantcal_worker.refinement.decoder import Decoder, UnmatchedError

    if reason := layout.format.ROUNDS_TO_NEAREST:
        return f"the {layout.plan.format} format rounds to nearest {reason}"
    if not (spec.quantization and spec.quantization.error_feedback):
        return "quantization.errorFeedback is false"
    if not pieces:
        return "the job has no dataset to refine on"
    try:
        Decoder(layout)
    except UnmatchedError as error:
        return f"transformers cannot run the layers of {layout.source.uri}: {error}"
    return None


def _segments(layout: Layout) -> list[int]:
    """A segment is whole shards, and ends with the one that gives it enough layers."""
    counts = [
        sum(split_model_layer(layer.tensors[0]) is not None for layer in shard.layers)
        for shard in layout.shards
    ]
    starts, before = [0], list(accumulate(counts, initial=0))
    for index in range(1, len(counts)):
        is_long = before[index] - before[starts[-1]] >= _SEGMENT_LAYERS
        if is_long and before[-1] - before[index] >= _SEGMENT_LAYERS // 2:
            starts.append(index)
    return starts
