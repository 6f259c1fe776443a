"""vLLM's `fp8` method. Its KV scales are used only with `--kv-cache-dtype fp8`."""

from typing import Any

from quantcal_worker.checkpoint.layout import Layout

KV_GRANULARITIES: tuple[str, ...] = ("none", "per-tensor")


def quantization_config(layout: Layout, kv_granularity: str) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "ignored_layers": layout.ignored_names,
    }
