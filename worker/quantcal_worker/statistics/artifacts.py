"""Derives the JSON artifacts from the merged statistics. See docs/output.md."""

from typing import Any

from quantcal_api.spec import KvCalibration, KvSearch
from quantcal_worker.model.names import DRAFT, expert_key
from quantcal_worker.statistics import file_names
from quantcal_worker.statistics.kv_search import search_per_head, search_per_tensor
from quantcal_worker.statistics.observation import Kind, Observation, Statistics
from quantcal_worker.statistics.ranges import tuned_scale_key

Artifact = dict[str, Any]

# The key says whether a site is in the draft model, and whether it is in routed experts.
_RANGE_FILES = {
    (False, False): file_names.ACTIVATIONS,
    (False, True): file_names.EXPERTS,
    (True, False): file_names.DRAFT_ACTIVATIONS,
    (True, True): file_names.DRAFT_EXPERTS,
}


def build_artifacts(statistics: Statistics, kv_cache: KvCalibration) -> dict[str, Artifact]:
    """Returns the artifacts by file name, without those that would be empty."""
    per_head = kv_cache.granularity == "per-head"
    artifacts: dict[str, Artifact] = {file: {} for file in file_names.RANGES}
    for name, observation in statistics.items():
        key, kind = name.removeprefix(DRAFT), observation.site.kind
        artifact = artifacts[_RANGE_FILES[name.startswith(DRAFT), kind is Kind.EXPERTS]]
        artifact[key] = (
            _ranges(observation) if per_head and kind is Kind.KV else _range(observation)
        )
        if kind is Kind.EXPERTS:
            artifact |= _expert_ranges(key, observation)
    if kv_cache.search:
        caches = [
            observation for observation in statistics.values() if observation.site.pattern_type
        ]
        artifacts |= (_tuned_per_head if per_head else _tuned_per_tensor)(caches, kv_cache.search)
    return {file: artifact for file, artifact in artifacts.items() if artifact}


def unrouted_experts(statistics: Statistics) -> list[str]:
    return [
        f"{name.removesuffix('.down_proj')}.{expert}"
        for name, observation in statistics.items()
        if observation.site.kind is Kind.EXPERTS and name.endswith(".down_proj")
        for expert in (observation.tokens == 0).nonzero()[0]
    ]


def _expert_ranges(key: str, observation: Observation) -> Artifact:
    """An expert that saw no token takes its layer's range, the safest that is known."""
    experts = enumerate(
        zip(observation.low.tolist(), observation.high.tolist(), observation.tokens, strict=True)
    )
    return {
        expert_key(key, expert): {"min": low, "max": high} if tokens else _range(observation)
        for expert, (low, high, tokens) in experts
    }


def _range(observation: Observation) -> dict[str, float]:
    return {"min": float(observation.low.min()), "max": float(observation.high.max())}


def _ranges(observation: Observation) -> dict[str, list[float]]:
    return {"min": observation.low.tolist(), "max": observation.high.tolist()}


def _tuned_per_tensor(caches: list[Observation], search: KvSearch) -> dict[str, Artifact]:
    choices = {
        observation.site.name: search_per_tensor(observation, search) for observation in caches
    }
    return {
        file_names.MULTIPLIERS: {name: choice.multiplier for name, choice in choices.items()},
        file_names.TUNED_SCALES: {
            tuned_scale_key(name): choice.scale for name, choice in choices.items()
        },
    }


def _tuned_per_head(caches: list[Observation], search: KvSearch) -> dict[str, Artifact]:
    choices = {
        observation.site.name: search_per_head(observation, search) for observation in caches
    }
    return {
        file_names.MULTIPLIERS_PER_HEAD: {
            name: [choice.multiplier for choice in heads] for name, heads in choices.items()
        },
        file_names.TUNED_SCALES_PER_HEAD: {
            tuned_scale_key(name, head): choice.scale
            for name, heads in choices.items()
            for head, choice in enumerate(heads)
        },
    }
