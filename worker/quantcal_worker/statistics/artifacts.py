"""The JSON artifacts, as pure functions of the merged statistics. See docs/artifacts.md."""

from typing import Any

from quantcal_api.spec import KvCalibration, KvSearch
from quantcal_worker.statistics import names
from quantcal_worker.statistics.kv_search import search_per_head, search_per_tensor
from quantcal_worker.statistics.observation import Kind, Observation, Statistics

Artifact = dict[str, Any]


def build_artifacts(statistics: Statistics, kv_cache: KvCalibration) -> dict[str, Artifact]:
    """By file name. A file with nothing to say is left out."""
    per_head = kv_cache.granularity == "per-head"
    artifacts = {
        names.ACTIVATIONS: {
            name: _ranges(seen) if per_head and seen.site.kind is Kind.KV else _range(seen)
            for name, seen in statistics.items()
        }
    }
    if kv_cache.search:
        caches = [seen for seen in statistics.values() if seen.site.kind is Kind.KV]
        artifacts |= (_tuned_per_head if per_head else _tuned_per_tensor)(caches, kv_cache.search)
    return {file: artifact for file, artifact in artifacts.items() if artifact}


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
