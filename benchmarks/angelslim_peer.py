"""Loads AngelSlim's hooks and search from its wheel, for tests and benchmarks to compare with."""

import contextlib
import importlib
import importlib.util
import io
import math
import os
import sys
import types
from pathlib import Path

import torch

from quantcal_worker.engine.patches import Patches


def _module(folder, name):
    """Imports a module without its parent packages, which need much that is not installed."""
    package = types.ModuleType(f"angelslim_{Path(folder).name}")
    package.__path__ = [str(Path(importlib.util.find_spec("angelslim").origin).parent / folder)]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{name}")


hooks = _module("compressor/quant/core/vllm_calibrate_utils", "hooks")
search = _module("compressor/quant/core/vllm_calibrate_utils", "search")
data_parallel = _module("utils", "vllm_calibration_dp")

os.environ.update(VLLM_MOE_COLLECT_STATS="1", VLLM_MOE_COLLECT_PER_EXPERT_STATS="1")


def empty_stats(names):
    return {name: {"min": torch.tensor(math.inf), "max": torch.tensor(-math.inf)} for name in names}


def as_json(stats):
    return {
        name: {end: bounds[end].tolist() for end in ("min", "max")}
        for name, bounds in stats.items()
    }


def calibrate(model, prefill, samples):
    """Runs AngelSlim's two passes: ranges on every sample, then the search on one in eight.

    AngelSlim edits vLLM's files to call its expert hook. Here patches at the same places call it.
    """
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.linear import LinearBase

    def modules(kind):
        return {name: module for name, module in model.named_modules() if isinstance(module, kind)}

    linears, attention, experts = modules(LinearBase), modules(Attention), modules(MoERunner)
    inputs, keys, values = empty_stats(linears), empty_stats(attention), empty_stats(attention)
    routed = empty_stats(f"{name}.{m}" for name in experts for m in ("gate_up_proj", "down_proj"))
    patches = Patches()
    for name, module in linears.items():
        _hook(patches, module, hooks.ActivationHook(name, inputs))
    for name, module in attention.items():
        _hook(patches, module, hooks.KVCacheHook(name, keys, values))
    for name, module in experts.items():
        _hook_experts(patches, name, module, routed)
    prefill(samples)
    patches.undo()

    model._kvcache_search_values = kept = {name: {"k": [], "v": []} for name in attention}
    for name, module in attention.items():
        _hook(patches, module, search.KVCacheValueHook(name, kept))
    prefill(samples[: max(1, len(samples) // 8)])
    patches.undo()
    caches = {f"{name}.k_cache": bounds for name, bounds in as_json(keys).items()}
    caches |= {f"{name}.v_cache": bounds for name, bounds in as_json(values).items()}
    with contextlib.redirect_stdout(io.StringIO()):
        search.KVMSEProfileCollector(caches, 0.8, 16.0, 50)(model)
    del model._kvcache_search_values
    return as_json(inputs) | caches | as_json(routed)


def _hook(patches, module, hook):
    patches.before(module, "forward", lambda *inputs, **_: hook(module, inputs, None))


def _hook_experts(patches, name, module, stats):
    ids = None

    def collect(matmul, values):
        experts = module.moe_config.num_experts
        hooks.collect_fused_moe_internal_stats(matmul, values, ids, experts, name, stats)

    def on_input(x, topk_ids, **_):
        nonlocal ids
        ids = topk_ids
        collect("gate_up_proj", x)

    def on_activation(original, kind, output, *args, **kwargs):
        original(kind, output, *args, **kwargs)
        collect("down_proj", output)

    backend = module.routed_experts.quant_method.moe_kernel.fused_experts
    patches.before(module.routed_experts, "forward_modular", on_input)
    patches.around(backend, "activation", on_activation)
