"""Encodes statistics as a safetensors file: a partial result, or statistics.safetensors.

Each field is one tensor, with the sites end to end in the order that the metadata lists them.
Channels are large and are read one site at a time, so each site has its own tensors for them.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from quantcal_worker.statistics.channels import Channels, HessianBlocks
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site, Statistics
from quantcal_worker.storage.array_file import Array, pack, unpack

Value = TypeVar("Value")

AMAX = "peaks"
"""The stored name of the field that holds each channel's largest magnitude."""
_SEPARATOR = ":"


def encode(statistics: Statistics, *, checksum: bool = False) -> bytes:
    observations = statistics.values()
    counts = np.concatenate([each.histogram.counts for each in observations])
    tensors = {
        "low": np.concatenate([each.low for each in observations]),
        "high": np.concatenate([each.high for each in observations]),
        "tokens": np.concatenate([each.tokens for each in observations]),
        "bins": np.concatenate([each.histogram.bins for each in observations]),
        "counts": counts.astype(np.min_scalar_type(counts.max(initial=0))),
    }
    tensors |= {
        f"{each.site.name}{_SEPARATOR}{field}": array
        for each in observations
        if each.channels
        for field, array in _fields(each.channels).items()
    }
    return pack(
        tensors, {"sites": json.dumps([_entry(each) for each in observations])}, checksum=checksum
    )


def decode(content: bytes) -> Statistics:
    return from_arrays(*unpack(content))


def by_site(tensors: Mapping[str, Value]) -> defaultdict[str, dict[str, Value]]:
    """Groups the tensors by site and field. Those that all sites share are under the empty name."""
    sites = defaultdict[str, dict[str, Value]](dict)
    for name, tensor in tensors.items():
        site, _, field = name.rpartition(_SEPARATOR)
        sites[site][field] = tensor
    return sites


def from_arrays(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> Statistics:
    fields = by_site(tensors)
    entries = json.loads(metadata["sites"])
    bin_slices = _slices([entry.pop("bins") for entry in entries])
    firsts = [entry.pop("first_channel", 0) for entry in entries]
    sites = [Site(**entry | {"kind": Kind(entry["kind"])}) for entry in entries]
    slot_slices = _slices([site.slots for site in sites])
    return {
        site.name: Observation(
            site,
            tensors["low"][slots],
            tensors["high"][slots],
            tensors["tokens"][slots],
            Histogram(tensors["bins"][bins], tensors["counts"][bins].astype(np.int64)),
            _channels_from(fields[site.name], first),
        )
        for site, slots, bins, first in zip(sites, slot_slices, bin_slices, firsts, strict=True)
    }


def hessian_from(fields: Mapping[str, Array]) -> HessianBlocks:
    return HessianBlocks(fields["squares"], fields["tokens"], fields.get("correlations"))


def _channels_from(fields: Mapping[str, Array], first: int) -> Channels | None:
    hessian = hessian_from(fields) if "squares" in fields else None
    return Channels(fields.get(AMAX), hessian, first) if fields else None


def _fields(channels: Channels) -> dict[str, Array]:
    fields = {AMAX: channels.amax} | (vars(channels.hessian) if channels.hessian else {})
    return {field: array for field, array in fields.items() if array is not None}


def _entry(observation: Observation) -> dict[str, Any]:
    entry = vars(observation.site) | {"bins": len(observation.histogram.bins)}
    if observation.channels and observation.channels.first:
        entry["first_channel"] = observation.channels.first
    return entry


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
