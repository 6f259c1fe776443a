"""Times the merge stage, in its own process, on synthetic partial results of Hy3's full size.

Usage: python -m benchmarks.merger
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import HY3
from quantcal_worker.collect import torch_kernels
from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.jobfile import load_spec
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site

LAYERS, EXPERTS, HEADS, HEAD_SIZE, TOP_K = 80, 192, 8, 128, 8
ROWS, UNIT_TOKENS = 256, 65536
"""Tokens for 64 full units. The plan's short last units make it 100, and each is stored full."""
LINEARS = (
    *("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate"),
    *("mlp.shared_mlp.gate_up_proj", "mlp.shared_mlp.down_proj"),
)


def write_job(folder):
    (folder / "source").mkdir()
    (folder / "source/config.json").write_text(json.dumps(HY3))
    (folder / "rows.jsonl").write_text(f'{{"input_ids": {[1] * 16384}}}\n' * ROWS)
    spec = {
        "model": {"uri": "source"},
        "dataset": {"uri": "rows.jsonl", "samples": ROWS},
        "engine": {"dummyWeights": True},
        "calibration": {"kvCache": {"granularity": "per-head", "search": {}}},
        "output": {"uri": "out"},
    }
    job = {"apiVersion": "quantcal.dev/v1alpha1", "kind": "CalibrationJob", "spec": spec}
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def one_cache():
    """A unit's worth of keys whose channels differ in size, as real ones do."""
    site = Site("cache", Kind.KV, HEADS, HEAD_SIZE, "bfloat16")
    collector = Collector([Share(site, range(HEADS))], torch.device("cpu"), torch_kernels)
    collector.begin(histograms=True)
    channels = torch.randn(HEADS, HEAD_SIZE).exp()
    collector.see_heads("cache", (torch.randn(UNIT_TOKENS, HEADS, HEAD_SIZE) * channels).bfloat16())
    return collector.read()["cache"]


def partial_result(caches, random):
    def ranges(name, kind, slots, tokens):
        high = random.uniform(1, 9, slots).astype(np.float32)
        return Observation(Site(name, kind, slots), -high, high, tokens, Histogram.empty())

    seen = []
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        seen += [ranges(f"{layer}.{n}", Kind.LINEAR, 1, np.array([UNIT_TOKENS])) for n in LINEARS]
        routed = random.multinomial(UNIT_TOKENS * TOP_K, [1 / EXPERTS] * EXPERTS)
        for matmul in ("gate_up_proj", "down_proj"):
            seen.append(ranges(f"{layer}.mlp.experts.{matmul}", Kind.EXPERTS, EXPERTS, routed))
        for side in "kv":
            cache = caches[random.integers(len(caches))]
            site = replace(cache.site, name=f"{layer}.self_attn.attn.{side}_cache")
            seen.append(replace(cache, site=site))
    return {each.site.name: each for each in seen}


def megabytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main(folder):
    torch.manual_seed(0)
    job = write_job(folder)
    plan = prepare(load_spec(job))
    work = Workspace(load_spec(job)).work(plan.fingerprint)
    caches, random = [one_cache() for _ in range(4)], np.random.default_rng(0)
    for unit in plan.units:
        work.write_partial(unit, partial_result(caches, random))

    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "quantcal_worker", "merge", job], check=True)
    seconds = time.perf_counter() - start
    # Linux starts a child's peak at its parent's size, so this can only overstate it.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{len(plan.units)} units, {megabytes(work.folder.path / 'partials'):,.0f} MB")
    print(f"merged in {seconds:.0f} s, with a peak of at most {peak:.2f} GiB")
    print(f"artifacts: {megabytes(folder / 'out/calibration'):,.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
