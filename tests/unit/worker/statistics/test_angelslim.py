"""On the same tensors, our artifacts equal those of AngelSlim's hooks, search and DP merge."""

import json
from functools import reduce
from types import SimpleNamespace

import pytest
import torch

from benchmarks.angelslim_peer import as_json, data_parallel, empty_stats, hooks, search
from quantcal_api.spec import KvCalibration, KvSearch
from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.statistics.artifacts import build_artifacts
from quantcal_worker.statistics.observation import Kind, Site, merge

HEADS, WIDTH, EXPERTS, TOP_K, TOKENS = 4, 32, 6, 2, 200
LINEAR, ATTENTION, MOE = (
    f"model.layers.0.{n}" for n in ("o_proj", "self_attn.attn", "mlp.experts")
)
MODULE = SimpleNamespace(num_kv_heads=HEADS)


def batch(seed):
    """What one DP rank sees."""
    generator = torch.Generator().manual_seed(seed)

    def noise(rows):
        values = torch.randn(rows, HEADS * WIDTH, generator=generator) ** 3
        return (values * torch.linspace(0.1, 5, HEADS * WIDTH)).bfloat16()

    ids = torch.rand(TOKENS, EXPERTS, generator=generator).topk(TOP_K).indices
    return SimpleNamespace(
        x=noise(TOKENS), k=noise(TOKENS), v=noise(TOKENS), down=noise(TOKENS * TOP_K), ids=ids
    )


@pytest.fixture(params=range(3))
def batches(request):
    return [batch(10 * request.param + rank) for rank in range(3)]


def ours(batches, granularity):
    sites = [Site(LINEAR, Kind.LINEAR)]
    sites += [Site(f"{ATTENTION}.{side}_cache", Kind.KV, HEADS, WIDTH, "bfloat16") for side in "kv"]
    sites += [Site(f"{MOE}.{m}_proj", Kind.EXPERTS, EXPERTS) for m in ("gate_up", "down")]
    shards = [SiteShard(site, range(site.slots)) for site in sites]
    observer = ActivationObserver(shards, torch.device("cpu"), torch_kernels)

    def unit(seen):
        observer.begin(histograms=True)
        observer.hold(seen.x)
        observer.observe_rows(LINEAR, seen.x)
        observer.observe_routed(f"{MOE}.gate_up_proj", seen.x, seen.ids)
        observer.observe_routed(f"{MOE}.down_proj", seen.down, seen.ids.reshape(-1, 1))
        observer.release()
        observer.observe_heads(f"{ATTENTION}.k_cache", seen.k)
        observer.observe_heads(f"{ATTENTION}.v_cache", seen.v)
        return observer.end()()

    settings = KvCalibration(granularity=granularity, search=KvSearch())
    return build_artifacts(reduce(merge, map(unit, batches)), settings)


def their_ranges(batches, kv_hook):
    inputs, keys, values = empty_stats([LINEAR]), empty_stats([ATTENTION]), empty_stats([ATTENTION])
    for seen in batches:
        hooks.ActivationHook(LINEAR, inputs)(None, (seen.x,), None)
        kv_hook(ATTENTION, keys, values)(MODULE, (None, seen.k, seen.v), None)
    caches = {f"{ATTENTION}.k_cache": keys[ATTENTION], f"{ATTENTION}.v_cache": values[ATTENTION]}
    return as_json(inputs | caches)


def test_expert_ranges_are_equal(batches):
    stats = empty_stats([f"{MOE}.gate_up_proj", f"{MOE}.down_proj"])
    for seen in batches:
        for matmul, values in (("gate_up_proj", seen.x), ("down_proj", seen.down)):
            hooks.collect_fused_moe_internal_stats(matmul, values, seen.ids, EXPERTS, MOE, stats)
    assert len(stats) == 2 * (EXPERTS + 1)
    assert ours(batches, "per-tensor")["moe_expert_stats.json"] == as_json(stats)


def per_tensor_profiles(seen, ranges):
    kept = {ATTENTION: {"k": [], "v": []}}
    search.KVCacheValueHook(ATTENTION, kept)(MODULE, (None, seen.k, seen.v), None)
    model = SimpleNamespace(_kvcache_search_values=kept)
    return {"kv_scale_mse_profiles.json": search.KVMSEProfileCollector(ranges, 0.8, 16, 50)(model)}


def per_head_profiles(seen, ranges):
    kept = {ATTENTION: {"k": [], "v": []}}
    search.KVCachePerHeadValueHook(ATTENTION, kept)(MODULE, (None, seen.k, seen.v), None)
    model = SimpleNamespace(_kvcache_perhead_search_values=kept)
    profiles = search.KVPerHeadMSEProfileCollector(ranges, 0.8, 16, 50)(model)
    return {
        "kv_scale_mse_profiles_per_head.json": search.get_kv_mse_profile_results_perhead([profiles])
    }


@pytest.mark.parametrize(
    ("granularity", "kv_hook", "profile"),
    [
        ("per-tensor", hooks.KVCacheHook, per_tensor_profiles),
        ("per-head", hooks.KVCachePerHeadHook, per_head_profiles),
    ],
)
def test_ranges_multipliers_and_scales_are_equal(batches, tmp_path, granularity, kv_hook, profile):
    artifacts, ranges = ours(batches, granularity), their_ranges(batches, kv_hook)
    assert artifacts["activation_stats.json"] == ranges

    results = [{"payload": profile(seen, ranges)} for seen in batches]
    data_parallel._merge_dp_kv_search_payloads(str(tmp_path), results, granularity, ranges)
    theirs = {file.name: json.loads(file.read_text()) for file in tmp_path.glob("kv_*.json")}
    assert len(theirs) == 2
    assert {name: artifacts[name] for name in theirs} == theirs
