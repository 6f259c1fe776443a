"""Reads the input and KV scales that the engine's kernels will use."""

from collections.abc import Iterable
from typing import Any

from vllm.model_executor.layers.attention import Attention

from quantcal_worker.engine.modules import modules_by_key

# This maps a scale's attribute to what follows its module's name in the name of its site.
_INPUT_SCALES = {
    "input_scale": "",
    "input_global_scale": "",
    "w13_input_scale": ".gate_up_proj",
    "w2_input_scale": ".down_proj",
}


def held_by(models: Iterable[Any]) -> dict[str, list[float]]:
    """Returns the scales by site. A cache that is scaled by head has only this rank's heads."""
    held = {}
    for name, module in modules_by_key(models):
        for attribute, end in _INPUT_SCALES.items():
            if (scale := getattr(module, attribute, None)) is not None:
                held[name.removesuffix(".routed_experts") + end] = scale.max()
        config = getattr(getattr(module, "quant_method", None), "moe_quant_config", None)
        if config and config.quant_dtype == "nvfp4":
            # The backends differ in what they leave in the module, but all are given reciprocals.
            experts = name.removesuffix(".routed_experts")
            held[f"{experts}.gate_up_proj"] = 1 / config.a1_gscale.min()
            held[f"{experts}.down_proj"] = 1 / config.a2_gscale.min()
        # A 16-bit cache may hold its scales too, and never uses them.
        if isinstance(module, Attention) and module.kv_cache_dtype.startswith("fp8"):
            held |= {f"{name}.k_cache": module._k_scale, f"{name}.v_cache": module._v_scale}
    return {site: scale.flatten().tolist() for site, scale in held.items()}
