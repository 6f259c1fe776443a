"""Calibration folders with invented statistics, for the tests of the report."""

import json

import numpy as np
import torch

from quantcal_api.spec import KvCalibration, KvSearch, Storage
from quantcal_worker.statistics import codec, file_names
from quantcal_worker.statistics.artifacts import build_artifacts
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.statistics.observation import PATTERNS, Histogram, Kind, Observation, Site
from quantcal_worker.storage import Folder

_ATTENTION = ("self_attn.qkv_proj", "self_attn.o_proj")
_DENSE = ("mlp.gate_up_proj", "mlp.down_proj")
_SHARED = ("mlp.gate", "mlp.shared_mlp.gate_up_proj", "mlp.shared_mlp.down_proj")


def linear(name, low, high):
    ends = np.array([[low], [high]], np.float32)
    return Observation(Site(name, Kind.LINEAR), *ends, np.array([1]), Histogram.empty())


def experts(name, tokens, peak=1.0):
    tokens = np.array(tokens)
    high = np.where(tokens > 0, peak, -np.inf).astype(np.float32)
    return Observation(
        Site(name, Kind.EXPERTS, len(tokens)), -high, high, tokens, Histogram.empty()
    )


def cache(name, heads):
    """Given each head's values."""
    values = torch.as_tensor(heads).bfloat16()
    patterns = values.view(torch.uint16).numpy() + PATTERNS * np.arange(len(values))[:, None]
    counts = np.bincount(patterns.ravel())
    bins = counts.nonzero()[0].astype(np.int32)
    low, high = (end.float().numpy() for end in values.aminmax(dim=1))
    site = Site(name, Kind.KV, len(values), 1, "bfloat16")
    tokens = np.full(len(values), values.shape[1])
    return Observation(site, low, high, tokens, Histogram(bins, counts[bins]))


def write_calibration(path, seen, granularity="per-tensor", search=None, samples=4, tokens=1000):
    statistics = {each.site.name: each for each in seen}
    artifacts = build_artifacts(statistics, KvCalibration(granularity=granularity, search=search))
    files = {name: json.dumps(artifact).encode() for name, artifact in artifacts.items()}
    files[file_names.STATISTICS] = codec.encode(statistics)
    manifest = Manifest(
        fingerprint="f",
        model_identity="m",
        samples=samples,
        tokens=tokens,
        dummy_weights=False,
        engine={},
        versions={},
        files=dict.fromkeys(files, ""),
        token_counts={},
    )
    files[file_names.MANIFEST] = manifest.model_dump_json().encode()
    return write_folder(path, files)


def write_folder(path, files):
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name).write_bytes(content)
    return Folder.open(str(path), Storage())


def model_statistics(layers, heads, routed=0, tokens=8_000_000, extra_module=None):
    """With routed experts it is like Hy3: the first layer is dense, and an MTP layer follows."""
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    for number in range(layers + bool(routed)):
        draft = number == layers
        layer = f"mtp/model.layers.{number}.mtp_block" if draft else f"model.layers.{number}"
        sparse = routed and number > 0
        modules = [*_ATTENTION, *(_SHARED if sparse else _DENSE), *filter(None, [extra_module])]
        for module in modules:
            growth = 3 if "down" in module else 1.2
            peak = 3 * np.exp(growth * number / layers + random.normal(0, growth / 7))
            spike = 90 if "down" in module and number in (2, layers - 2) else 1
            yield linear(f"{layer}.{module}", -peak / 2, peak * spike)
        if sparse:
            liking = random.lognormal(0, 0.4 + number / layers, routed)
            liking *= np.where(random.random(routed) < 0.004, 1e-5, 1)
            counts = random.multinomial(8 * tokens, liking / liking.sum())
            for matmul in ("gate_up_proj", "down_proj"):
                yield experts(f"{layer}.mlp.experts.{matmul}", counts, random.lognormal(2.5, 0.3))
        for side in "" if draft else "kv":
            channels = (0.8 * torch.randn(heads, 1, 64, generator=generator)).exp()
            values = torch.randn(heads, 128, 64, generator=generator) * channels
            yield cache(f"{layer}.self_attn.attn.{side}_cache", values.flatten(1))


def write_hy3(path):
    tokens = 8_000_000
    seen = model_statistics(layers=80, heads=8, routed=192, tokens=tokens)
    return write_calibration(path, seen, "per-head", KvSearch(), samples=512, tokens=tokens)
