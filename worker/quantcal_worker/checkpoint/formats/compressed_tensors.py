"""The compressed-tensors format. A `kv_cache_scheme` turns vLLM's FP8 cache on."""

from typing import Any

from quantcal_worker.checkpoint.layout import Layout

_KV_STRATEGIES = {"none": None, "per-tensor": "tensor", "per-head": "attn_head"}

KV_GRANULARITIES: tuple[str, ...] = tuple(_KV_STRATEGIES)


def quantization_config(layout: Layout, kv_granularity: str) -> dict[str, Any]:
    kv_strategy = _KV_STRATEGIES[kv_granularity]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": _static_fp8("tensor"),
                "input_activations": _static_fp8("tensor"),
            }
        },
        "ignore": layout.ignored_names,
        "kv_cache_scheme": kv_strategy and _static_fp8(kv_strategy),
    }


def _static_fp8(strategy: str) -> dict[str, Any]:
    return {
        "num_bits": 8,
        "type": "float",
        "strategy": strategy,
        "symmetric": True,
        "dynamic": False,
    }
