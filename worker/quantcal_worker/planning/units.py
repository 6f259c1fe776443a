"""Cuts the samples into batches and units, in the same way for any data-parallel size."""

import math
from collections.abc import Sequence
from itertools import accumulate

from quantcal_api.spec import Spec
from quantcal_worker.common import progress
from quantcal_worker.common.packing import pack
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.plan.types import EngineSettings, Unit

BATCHES_PER_UNIT = 4
"""A unit is long enough that storing its result is cheap, and short enough to run again."""
_SMALL_JOB = 32
"""A job of this many batches ends before more replicas could start, so its units stay long."""
_FEWEST_UNITS = 64
"""A larger job has shorter units if it must, so that each of 16 ranks gets about four."""

MAX_BATCH_SAMPLES = 256

MOMENT_TOKENS = 96_000
"""The products of input channels are drawn from the units that start within so many tokens."""
MOMENT_UNITS = 16
"""The most units that keep those products. Each stores about 0.1% of a dense model's size."""
_ENOUGH_MOMENT_TOKENS = 24_000
"""Blocks of 128 channels gain little from more, as `benchmarks.stride` shows."""


def plan_units(spec: Spec, engine: EngineSettings, samples: Sequence[Sample]) -> list[Unit]:
    search = spec.calibration.kv_cache.search
    searched = (search.samples or len(samples)) if search else 0
    units = cut_into_units(list(map(len, samples)), engine.max_batched_tokens, searched)
    if (replicas := spec.parallelism.data_parallel) > len(units):
        progress.warn(
            f"dataParallel is {replicas}, but the samples make only "
            f"{progress.counted(len(units), 'unit')} of work: the other replicas would stay idle"
        )
    return with_stride(with_moments(units)) if engine.observe_channels else units


def cut_into_units(
    lengths: Sequence[int], batch_tokens: int, searched: int, unit_batches: int | None = None
) -> list[Unit]:
    """Cuts the samples in order. Only the units of the first `searched` ones keep histograms.

    A sample longer than `batch_tokens` is a batch of its own, which the engine runs in chunks.
    """
    parts = {True: lengths[:searched], False: lengths[searched:]}
    batches = [
        (histograms, batch)
        for histograms, part in parts.items()
        for batch in pack(part, int, batch_tokens, most=MAX_BATCH_SAMPLES)
    ]
    unit_batches = unit_batches or _batches_per_unit(len(batches))
    tail = len(batches) - _short_units(len(batches))
    groups = [
        (histograms, group)
        for histograms in parts
        for group in pack(
            (batch for kept, batch in batches[:tail] if kept == histograms),
            sum,
            batch_tokens * unit_batches,
        )
    ]
    groups += [(histograms, [batch]) for histograms, batch in batches[tail:]]
    return [
        Unit(index=index, batches=group, histograms=histograms)
        for index, (histograms, group) in enumerate(groups)
    ]


def with_moments(units: Sequence[Unit], within: int = MOMENT_TOKENS) -> list[Unit]:
    """Marks the first units as those that collect the products of input channels."""
    before = accumulate((unit.tokens for unit in units), initial=0)
    return [
        unit.replace(moments=tokens < within and unit.index < MOMENT_UNITS)
        for unit, tokens in zip(units, before, strict=False)
    ]


def with_stride(units: Sequence[Unit]) -> list[Unit]:
    """Spreads the tokens whose products are collected evenly over the units that collect them."""
    stride = _stride([length for unit in units if unit.moments for length in unit.lengths])
    earlier = accumulate((unit.tokens for unit in units), initial=0)
    return [
        unit.replace(moment_start=-tokens % stride, moment_stride=stride) if unit.moments else unit
        for unit, tokens in zip(units, earlier, strict=False)
    ]


def _stride(lengths: Sequence[int]) -> int:
    """Returns the longest stride that leaves enough tokens, and is not in step with the rows.

    A row's first token has far larger activations than the others, so it must not be favoured.
    """
    *firsts, tokens = accumulate(lengths, initial=0)
    for stride in range(tokens // _ENOUGH_MOMENT_TOKENS, 1, -1):
        if sum(first % stride == 0 for first in firsts) <= math.ceil(1.25 * len(firsts) / stride):
            return stride
    return 1


def _batches_per_unit(batches: int) -> int:
    if batches <= _SMALL_JOB:
        return BATCHES_PER_UNIT
    return min(BATCHES_PER_UNIT, max(1, batches // _FEWEST_UNITS))


def _short_units(batches: int) -> int:
    """Returns how many of the last batches are a unit each, so that the ranks end together.

    That is at most three for each of 16 ranks. A smaller job keeps most of its units long.
    """
    return min(48, max(batches // 5, batches - _SMALL_JOB))
