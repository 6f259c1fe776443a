"""AngelSlim's layout: vLLM's `fp8`, with KV scales in a file and under names of their own."""

from collections.abc import Mapping

import torch

from quantcal_worker.checkpoint.formats.base import Contents, Document, KvForm
from quantcal_worker.checkpoint.formats.fp8 import Fp8


class AngelSlim(Fp8):
    KV_FILE = "kv_cache_scales.safetensors"
    KV_TENSOR = "{attention}.{side}_cache.scale"

    def settings(self, contents: Contents) -> Document:
        settings = super().settings(contents)
        if set(contents.kv_cache.values()) - {"dynamic"}:
            settings["quantization_config"]["kv_cache_scheme"] = "static"
        if contents.kv_cache:
            sides = {f"{side}_quant": _side(form) for side, form in contents.kv_cache.items()}
            settings["attn_quant_config"] = {
                "kv_cache_quant": {"dtype": "fp8_e4m3", **sides},
                "q_quant": _side("dynamic"),
            }
        return settings

    def objection(self, contents: Contents) -> str | None:
        return None

    def unknown_to_vllm(self, kv_cache: Mapping[str, KvForm]) -> str | None:
        other = set(kv_cache.values()) - {"per-tensor"}
        return f"AngelSlim's {min(other)} KV scales" if other else None

    def kv_scale(self, exact: torch.Tensor, model_dtype: torch.dtype) -> torch.Tensor:
        return exact.flatten()


def _side(form: KvForm) -> Document:
    if form == "dynamic":
        return {"dtype": "fp8_e4m3", "scheme": "dynamic", "granularity": "per_token_per_head"}
    return {"dtype": "fp8_e4m3", "scheme": "static", "granularity": form.replace("-", "_")}
