"""Statistics as a safetensors file: a partial result, or statistics.safetensors.

Each field is one tensor, with the sites end to end in the order that the metadata lists them.
"""

import json
from dataclasses import asdict
from itertools import accumulate, pairwise

import numpy as np
import safetensors.numpy

from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site, Statistics


def encode(statistics: Statistics) -> bytes:
    seen = statistics.values()
    counts = np.concatenate([each.histogram.counts for each in seen])
    tensors = {
        "low": np.concatenate([each.low for each in seen]),
        "high": np.concatenate([each.high for each in seen]),
        "tokens": np.concatenate([each.tokens for each in seen]),
        "bins": np.concatenate([each.histogram.bins for each in seen]),
        "counts": counts.astype(np.min_scalar_type(counts.max(initial=0))),
    }
    sites = [asdict(each.site) | {"bins": len(each.histogram.bins)} for each in seen]
    # One key only: the library writes several in no fixed order.
    return safetensors.numpy.save(tensors, {"sites": json.dumps(sites)})


def decode(content: bytes) -> Statistics:
    tensors = safetensors.numpy.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    entries = json.loads(header["__metadata__"]["sites"])
    bin_spans = _spans([entry.pop("bins") for entry in entries])
    sites = [Site(**entry | {"kind": Kind(entry["kind"])}) for entry in entries]
    slot_spans = _spans([site.slots for site in sites])
    return {
        site.name: Observation(
            site,
            tensors["low"][slots],
            tensors["high"][slots],
            tensors["tokens"][slots],
            Histogram(tensors["bins"][bins], tensors["counts"][bins].astype(np.int64)),
        )
        for site, slots, bins in zip(sites, slot_spans, bin_spans, strict=True)
    }


def _spans(sizes: list[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
