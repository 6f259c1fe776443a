"""The JSON artifacts, as pure functions of the merged statistics. See docs/artifacts.md."""

from typing import Any

from quantcal_api.spec import KvCalibration, KvSearch
from quantcal_worker.statistics import names
from quantcal_worker.statistics.kv_search import search_per_head, search_per_tensor
from quantcal_worker.statistics.observation import Kind, Observation, Statistics

Artifact = dict[str, Any]

# By whether a site is in the draft model, and whether it is in routed experts.
_RANGE_FILES = {
    (False, False): names.ACTIVATIONS,
    (False, True): names.EXPERTS,
    (True, False): names.DRAFT_ACTIVATIONS,
    (True, True): names.DRAFT_EXPERTS,
}


def build_artifacts(statistics: Statistics, kv_cache: KvCalibration) -> dict[str, Artifact]:
    """By file name. A file with nothing to say is left out."""
    per_head = kv_cache.granularity == "per-head"
    artifacts: dict[str, Artifact] = {file: {} for file in names.RANGES}
    for name, seen in statistics.items():
        key, kind = name.removeprefix(names.DRAFT), seen.site.kind
        artifact = artifacts[_RANGE_FILES[name.startswith(names.DRAFT), kind is Kind.EXPERTS]]
        artifact[key] = _ranges(seen) if per_head and kind is Kind.KV else _range(seen)
        if kind is Kind.EXPERTS:
            artifact |= _expert_ranges(key, seen)
    if kv_cache.search:
        caches = [seen for seen in statistics.values() if seen.site.pattern_type]
        artifacts |= (_tuned_per_head if per_head else _tuned_per_tensor)(caches, kv_cache.search)
    return {file: artifact for file, artifact in artifacts.items() if artifact}


def unrouted_experts(statistics: Statistics) -> list[str]:
    return [
        f"{name.removesuffix('.down_proj')}.{expert}"
        for name, seen in statistics.items()
        if seen.site.kind is Kind.EXPERTS and name.endswith(".down_proj")
        for expert in (seen.tokens == 0).nonzero()[0]
    ]


def _expert_ranges(key: str, seen: Observation) -> Artifact:
    """An expert that saw no token takes its layer's range, the safest that is known."""
    experts = enumerate(zip(seen.low.tolist(), seen.high.tolist(), seen.tokens, strict=True))
    return {
        names.expert_key(key, expert): {"min": low, "max": high} if tokens else _range(seen)
        for expert, (low, high, tokens) in experts
    }


def _range(seen: Observation) -> dict[str, float]:
    return {"min": float(seen.low.min()), "max": float(seen.high.max())}


def _ranges(seen: Observation) -> dict[str, list[float]]:
    return {"min": seen.low.tolist(), "max": seen.high.tolist()}


def _tuned_per_tensor(caches: list[Observation], search: KvSearch) -> dict[str, Artifact]:
    choices = {seen.site.name: search_per_tensor(seen, search) for seen in caches}
    return {
        names.MULTIPLIERS: {name: choice.multiplier for name, choice in choices.items()},
        names.TUNED_SCALES: {
            names.tuned_scale_key(name): choice.scale for name, choice in choices.items()
        },
    }


def _tuned_per_head(caches: list[Observation], search: KvSearch) -> dict[str, Artifact]:
    choices = {seen.site.name: search_per_head(seen, search) for seen in caches}
    return {
        names.MULTIPLIERS_PER_HEAD: {
            name: [choice.multiplier for choice in heads] for name, heads in choices.items()
        },
        names.TUNED_SCALES_PER_HEAD: {
            names.tuned_scale_key(name, head): choice.scale
            for name, heads in choices.items()
            for head, choice in enumerate(heads)
        },
    }
