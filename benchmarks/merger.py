"""Times the merge stage, in its own process, on synthetic partial results of Hy3's full size.

Every unit has histograms, and the channel statistics that the plan gives it.

Usage: python -m benchmarks.merger [--layers 80] [--rows 512] [--tokens 16384]
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import HY3
from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.planning.units import BATCHES_PER_UNIT
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics.channels import WIDEST_BLOCK, Channels, HessianBlocks
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site
from quantcal_worker.workspace.workspace import Workspace
from tests.support.jobs import QUANTCAL, load_spec, write_spec
from tests.support.rows import write_rows

LAYERS, EXPERTS, HEADS, HEAD_SIZE, TOP_K = 80, 192, 8, 128, 8
HIDDEN, EXPERT_WIDTH, WEIGHT_BYTES = 4096, 1536, 590e9
# Each linear module has the width of its input, or None if its channels are not collected.
LINEARS = {
    "self_attn.qkv_proj": HIDDEN,
    "self_attn.o_proj": 64 * HEAD_SIZE,
    "mlp.gate": None,
    "mlp.shared_mlp.gate_up_proj": HIDDEN,
    "mlp.shared_mlp.down_proj": EXPERT_WIDTH,
}


def write_job(folder, layers, rows, tokens):
    (folder / "source").mkdir()
    (folder / "source/config.json").write_text(json.dumps(HY3 | {"num_hidden_layers": layers}))
    write_rows(folder / "rows.jsonl", [[1] * tokens] * rows)
    spec = {
        "model": {"uri": "source"},
        "dataset": {"uri": "rows.jsonl", "samples": rows},
        "engine": {"dummyWeights": True, "maxBatchedTokens": tokens},
        "calibration": {"collect": "all", "kvCache": {"granularity": "per-head", "search": {}}},
        "output": {"uri": "out"},
    }
    return write_spec(folder / "job.yaml", spec)


def one_cache(tokens):
    """Returns a unit's worth of keys whose channels differ in size, as real ones do."""
    site = Site("cache", Kind.KV, HEADS, HEAD_SIZE, "bfloat16")
    observer = ActivationObserver(
        [SiteShard(site, range(HEADS))], torch.device("cpu"), torch_kernels
    )
    observer.begin(histograms=True)
    channels = torch.randn(HEADS, HEAD_SIZE).exp()
    observer.observe_heads("cache", (torch.randn(tokens, HEADS, HEAD_SIZE) * channels).bfloat16())
    return observer.end()()["cache"]


def pooled_channels(width, unit, random):
    amax = random.uniform(1, 9, width).astype(np.float32)
    if not unit.moments:
        return Channels(amax, None)
    shape = width // WIDEST_BLOCK, WIDEST_BLOCK * (WIDEST_BLOCK - 1) // 2
    correlations = random.integers(-3000, 3000, shape, np.int16)
    return Channels(amax, HessianBlocks(amax[None] ** 2, np.array([unit.tokens]), correlations))


def channels_by_expert(routed, unit, random):
    if not unit.moments:
        return None
    return Channels(
        None, HessianBlocks(random.random((EXPERTS, EXPERT_WIDTH), np.float32), routed, None)
    )


def partial_result(unit, layers, caches, random):
    def ranges(name, kind, slots, tokens, channels):
        high = random.uniform(1, 9, slots).astype(np.float32)
        site = Site(name, kind, slots)
        return Observation(site, -high, high, tokens, Histogram.empty(), channels)

    seen = []
    for layer in (f"model.layers.{n}" for n in range(layers)):
        for name, width in LINEARS.items():
            channels = width and pooled_channels(width, unit, random)
            tokens = np.array([unit.tokens])
            seen.append(ranges(f"{layer}.{name}", Kind.LINEAR, 1, tokens, channels))
        routed = random.multinomial(unit.tokens * TOP_K, [1 / EXPERTS] * EXPERTS)
        for name, channels in (
            ("mlp.experts.gate_up_proj", pooled_channels(HIDDEN, unit, random)),
            ("mlp.experts.down_proj", channels_by_expert(routed, unit, random)),
        ):
            seen.append(ranges(f"{layer}.{name}", Kind.EXPERTS, EXPERTS, routed, channels))
        for side in "kv":
            cache = caches[random.integers(len(caches))]
            site = replace(cache.site, name=f"{layer}.self_attn.attn.{side}_cache")
            seen.append(replace(cache, site=site))
    return {each.site.name: each for each in seen}


def mebibytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 2**20


def measure(folder, layers, rows, tokens):
    torch.manual_seed(0)
    job = write_job(folder, layers, rows, tokens)
    plan = prepare(load_spec(job)).plan
    work = Workspace(load_spec(job)).work(plan.fingerprint)
    # The plan's last units are short, but each is stored with a full unit's histograms.
    caches = [one_cache(BATCHES_PER_UNIT * tokens) for _ in range(4)]
    random = np.random.default_rng(0)
    for unit in plan.units:
        work.write_partial(unit, partial_result(unit, layers, caches, random))
    size = mebibytes(work.folder.path / "partials")  # The merger removes them.

    start = time.perf_counter()
    subprocess.run([*QUANTCAL, "merge", job], check=True)
    seconds = time.perf_counter() - start
    # Linux starts a child's peak at its parent's size, so this can only overstate it.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    summed = sum(unit.moments for unit in plan.units)
    fraction = size * 2**20 / (WEIGHT_BYTES * layers / LAYERS)
    print(f"{len(plan.units)} units, {summed} of them with Hessian blocks")
    print(f"partial results: {size:,.0f} MiB, {fraction:.2%} of the weights")
    print(f"merged in {seconds:.0f} s, with a peak of at most {peak:.2f} GiB")
    print(f"artifacts: {mebibytes(folder / 'out/calibration'):,.0f} MiB")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=16384, help="in each row, and in a batch")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary:
        measure(Path(temporary), options.layers, options.rows, options.tokens)


if __name__ == "__main__":
    main()
