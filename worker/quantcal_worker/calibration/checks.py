"""Checks a unit's statistics before they are stored: each site saw every token, and no NaN."""

import numpy as np

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import module_key
from quantcal_worker.plan.types import Unit
from quantcal_worker.statistics.observation import Kind, Observation, Statistics


def check_sites(statistics: Statistics, needed: list[str]) -> None:
    """Refuses statistics that lack a site which the quantization plan needs."""
    present = {module_key(name) for name in statistics}
    if missing := [name for name in needed if module_key(name) not in present]:
        raise StageError(
            Cause.INVALID_MODEL,
            f"the checkpoint needs statistics of {missing[0]}, which the engine does not run under "
            "that name. Add the module to quantization.ignore, or remove what needs it",
        )


def without_idle_modules(statistics: Statistics, needed: list[str]) -> Statistics:
    """Leaves out the linear modules that the engine never called, unless they are needed.

    An untested class may use a module's weights directly. In a tested one, a hook is broken.
    """
    keys = set(map(module_key, needed))
    return {
        name: observation
        for name, observation in statistics.items()
        if observation.site.kind is not Kind.LINEAR
        or observation.tokens.any()
        or module_key(name) in keys
    }


def check_unit(statistics: Statistics, unit: Unit) -> None:
    # The sites come in the forward pass's order, so the error names the first that went wrong.
    for name, observation in statistics.items():
        if problem := _count_problem(observation, unit):
            raise StageError(
                Cause.COUNT_MISMATCH,
                f"{name} {problem} in unit {unit.index}, so its statistics cannot be trusted. "
                "The engine runs this module in a way that calibration does not support",
            )
        if not _is_finite(observation):
            raise StageError(
                Cause.NOT_FINITE,
                f"{name} saw NaN or infinity in unit {unit.index}. Check the weights before it, "
                "or set engine.dtype to bfloat16 if it is float16",
            )


def _is_finite(observation: Observation) -> bool:
    used = observation.tokens > 0
    arrays = [observation.low[used], observation.high[used]]
    if observation.channels and observation.channels.amax is not None:
        arrays.append(observation.channels.amax)
    if observation.channels and observation.channels.hessian:
        # The squares suffice, because no product is larger than both of its squares.
        arrays.append(observation.channels.hessian.squares)
    return all(np.isfinite(array).all() for array in arrays)


def _count_problem(observation: Observation, unit: Unit) -> str | None:
    site, tokens = observation.site, unit.tokens * observation.site.per_token
    counts = (
        observation.tokens.sum(keepdims=True) if site.kind is Kind.EXPERTS else observation.tokens
    )
    if len(wrong := counts[counts != tokens]):
        return f"saw {wrong[0]} tokens instead of {tokens}"
    expected = tokens * site.slots * site.width if unit.histograms and site.pattern_type else 0
    if (counted := observation.histogram.counts.sum()) != expected:
        return f"counted {counted} values instead of {expected}"
    if observation.channels and (hessian := observation.channels.hessian):
        expected = tokens  # Each expert's own squares are summed over all of its tokens.
        if hessian.correlations is not None:
            expected = unit.moment_rows(1 if site.kind is Kind.EXPERTS else site.per_token)
        if (counted := hessian.tokens.sum()) != expected:
            return f"summed its channels over {counted} tokens instead of {expected}"
    return None
