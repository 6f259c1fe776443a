"""Stands in for the calibrate stage alone, so that the stages around it are tested quickly."""

import zlib
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from quantcal_worker.model.names import (
    expert_number,
    experts_of,
    site_of,
)
from quantcal_worker.model.source import SourceModel
from quantcal_worker.stages.merge import merge
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site
from quantcal_worker.workspace.workspace import Workspace
from tests.support.channels import observation_of
from tests.support.jobs import load_spec

LOW, HIGH = -4.48, 2.0


def prepare_and_merge(job, cache_amax=None):
    """As if every site had seen values from LOW to HIGH, with a few channels far above the rest.

    `cache_amax` gives, for a KV site, the largest value of each of its slots.
    """
    spec = load_spec(job)
    plan = prepare(spec).plan
    store_partials(spec, plan, plan.units, cache_amax)
    merge(spec)
    return spec


def store_partials(spec, plan, units, cache_amax=None):
    widths = input_widths(SourceModel(spec.model, spec.storage)) if spec.quantization else {}
    for unit in units:
        statistics = {name: _range(name, unit, cache_amax) for name in plan.needed_sites}
        for name, (width, experts) in widths.items():
            seen = _observed(name, width, experts, unit.tokens, unit.index, unit.moments)
            statistics[name] = (
                seen if plan.engine.observe_channels else replace(seen, channels=None)
            )
        Workspace(spec).work(plan.fingerprint).write_partial(unit, statistics)


def inputs_of(site, tokens, width, seed=0):
    """Correlated, as real inputs are. Each site has outliers of its own."""
    own = torch.Generator().manual_seed(zlib.crc32(site.encode()))
    mixing = torch.randn(16, width, generator=own) / 4
    sizes = torch.where(torch.rand(width, generator=own) < 0.04, 0.5, 0.02)
    rows = torch.Generator().manual_seed(seed)
    noise = (
        torch.randn(tokens, 16, generator=rows) @ mixing
        + torch.randn(tokens, width, generator=rows) / 3
    )
    values = (noise * sizes).clamp(LOW, HIGH)
    values[0, sizes.argmax()], values[-1, sizes.argmax()] = HIGH, LOW
    return values


def input_widths(source):
    """For each linear site, its input's width and the number of its experts."""
    family = source.config.family
    tensors = family.unstack(source.tensors)
    linears = {
        name.removesuffix(".weight"): t.shape[1]
        for name, t in tensors.items()
        if len(t.shape) == 2 and name.endswith(".weight")
    }
    widths = {}
    for module, width in linears.items():
        if family.is_quantizable(module):
            site = site_of(family.fused_name(module, linears))
            experts = expert_number(module) + 1 if experts_of(module) else 0
            widths[site] = width, max(experts, widths.get(site, (0, 0))[1])
    return widths


@cache
def _observed(site, width, experts, tokens, seed, moments):
    """Hundreds of tests ask for the same few."""
    ids = torch.arange(tokens) % experts if experts else None
    return observation_of(site, inputs_of(site, tokens, width, seed), ids, experts, moments=moments)


def _range(name, unit, cache_amax):
    if cache_amax and name.endswith("_cache"):
        amax = np.float32(cache_amax(name))
        site, counts = Site(name, Kind.KV, len(amax)), np.full(len(amax), unit.tokens)
        return Observation(site, -amax / 2, amax, counts, Histogram.empty())
    site = Site(name, Kind.KV if name.endswith("_cache") else Kind.LINEAR)
    return Observation(
        site, np.float32([LOW]), np.float32([HIGH]), np.int64([unit.tokens]), Histogram.empty()
    )
