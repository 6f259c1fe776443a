"""Suggests the `quantization.ignore` with which a checkpoint over its limits would likely pass."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from quantcal_api.outcome import Accuracy, Cause
from quantcal_api.schemes import Limits
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import layer_of, module_key
from quantcal_worker.quantization.build import build_plan
from quantcal_worker.verification.evaluations.block_errors import BlockError, BlockErrors
from quantcal_worker.verification.evaluations.held_out import HeldOutAccuracy
from quantcal_worker.verification.result import VerificationResult
from quantcal_worker.workspace.context import JobContext

_MARGIN: Final = 0.8
"""The advice aims at this much of a limit, since a block's error only roughly predicts the KL."""
_UNMENDABLE: Final = (Cause.SCALE_NOT_LOADED, Cause.NOT_SERVABLE)


class IgnoreAdvice(NamedTuple):
    rules: list[str]
    """The job's own rules and the worst blocks. It is empty if no rule is likely to help."""
    share: float
    """The part of the error that those blocks cause."""
    notes: list[str]


def suggest_ignore(job: JobContext, result: VerificationResult) -> IgnoreAdvice | None:
    """Returns None unless the checkpoint works and is over a limit."""
    accuracies, errors = result.of(HeldOutAccuracy), result.of(BlockErrors)
    if not (accuracies and errors) or any(each.cause in _UNMENDABLE for each in result.failures):
        return None
    accuracy = accuracies.by_predictor["model"]
    if not (accuracy and (excess := _excess(accuracy, job.spec.limits))):
        return None
    plan, quantization, notes = job.layout.plan, job.spec.quantization, []
    assert quantization
    if plan.kv_cache:
        notes.append("attention's error includes the FP8 cache's, which `ignore` leaves on")
    quantized = {_block_of(module_key(name)) for name in plan.modules}
    worst = _worst_blocks([block for block in errors.shares if block.name in quantized], excess)
    rules = [*quantization.ignore, *(block.name for block in worst)]
    try:
        build_plan(quantization.replace(ignore=rules), job.layout.source, job.plan.coverage)
    except StageError:  # Some formats have no ignore list.
        worst = []
    if not worst:
        notes.append("no quantization.ignore is likely to pass: try a scheme with more bits")
        return IgnoreAdvice([], 0, notes)
    return IgnoreAdvice(rules, sum(block.share for block in worst), notes)


def _excess(accuracy: Accuracy, limits: Limits) -> float:
    """Returns the share of the checkpoint's error that would have to go for it to pass."""
    pairs = [
        (limits.max_kl, accuracy.kl),
        (math.log1p(limits.max_perplexity_increase), math.log1p(accuracy.perplexity_increase)),
    ]
    return max((1 - limit / found for limit, found in pairs if found > limit), default=0)


def _worst_blocks(blocks: Sequence[BlockError], excess: float) -> list[BlockError]:
    """Returns the fewest blocks whose shares cover `excess`, or none if that takes them all."""
    chosen: list[BlockError] = []
    for block in sorted(blocks, key=lambda block: -block.share):
        if sum(each.share for each in chosen) >= 1 - (1 - excess) * _MARGIN:
            return chosen
        chosen.append(block)
    return []


def _block_of(module: str) -> str:
    layer = layer_of(module)
    return f"{layer}.{module.removeprefix(layer).split('.')[1]}"
