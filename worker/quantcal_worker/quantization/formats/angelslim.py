"""AngelSlim's format: vLLM's `fp8`, with KV scales in a file and under names of their own."""

import torch

from quantcal_worker.model.families.base import Family
from quantcal_worker.quantization.formats.base import Document
from quantcal_worker.quantization.formats.fp8 import Fp8
from quantcal_worker.quantization.plan import KvStrategy, QuantizationPlan


class AngelSlim(Fp8):
    KV_FILE = "kv_cache_scales.safetensors"
    KV_TENSOR = "{attention}.{side}_cache.scale"
    NEEDS_EVERY_KV_SCALE = False  # AngelSlim's own configs ask for KV scales and leave MTP out.
    ROUNDS_TO_NEAREST = "as AngelSlim does"

    def config(self, plan: QuantizationPlan) -> Document:
        config = super().config(plan)
        if set(plan.kv_cache.values()) - {"dynamic"}:
            config["quantization_config"]["kv_cache_scheme"] = "static"
        if plan.kv_cache:
            sides = {f"{side}_quant": _side(strategy) for side, strategy in plan.kv_cache.items()}
            config["attn_quant_config"] = {
                "kv_cache_quant": {"dtype": "fp8_e4m3", **sides},
                "q_quant": _side("dynamic"),
            }
        return config

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        return None

    def unknown_to_vllm(self, plan: QuantizationPlan) -> str | None:
        other = set(plan.kv_cache.values()) - {"per-tensor"}
        return f"AngelSlim's {min(other)} KV scales" if other else None

    def kv_scale(self, exact: torch.Tensor, model_dtype: torch.dtype) -> torch.Tensor:
        return exact.flatten()


def _side(strategy: KvStrategy) -> Document:
    if strategy == "dynamic":
        return {"dtype": "fp8_e4m3", "scheme": "dynamic", "granularity": "per_token_per_head"}
    return {"dtype": "fp8_e4m3", "scheme": "static", "granularity": strategy.replace("-", "_")}
