"""NVIDIA's ModelOpt format, as vLLM reads it."""

import json
from fnmatch import fnmatch
from functools import partial

import torch

from tests.support.decoding.inputs import FP4_SIZES, FP8, as_fp8
from tests.support.decoding.names import experts_or_itself, fused_name

FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}


def read(checkpoint, quantization):
    algorithm, excluded = quantization["quant_algo"], quantization["ignore"]
    has_cache = quantization.get("kv_cache_scheme") == FP8_CACHE
    older = json.loads((checkpoint.folder / "hf_quant_config.json").read_text())["quantization"]
    assert (older["quant_algo"], older["exclude_modules"]) == (algorithm, excluded)
    assert older["kv_cache_quant_algo"] == ("FP8" if has_cache else None)
    assert "lm_head" in excluded

    for module in checkpoint.linears:
        names = (experts_or_itself(module), experts_or_itself(fused_name(module)))
        if any(rule in name or fnmatch(name, rule) for name in names for rule in excluded):
            continue
        own = quantization
        if algorithm == "MIXED_PRECISION":
            assert older["quantized_layers"] == quantization["quantized_layers"]
            own = quantization["quantized_layers"][names[0]]
        if own["quant_algo"] == "FP8":
            codes = checkpoint.take(f"{module}.weight", FP8)
            inputs = partial(as_fp8, scale=checkpoint.input_scale(module, ()))
            scale = checkpoint.scale(f"{module}.weight_scale", ())
            checkpoint.restore(module, codes, scale, codes.shape, inputs)
        else:
            assert own["group_size"] == 16
            assert older.get("group_size") == quantization.get("group_size")
            _nvfp4_module(
                checkpoint, module, {"NVFP4": True, "W4A16_NVFP4": False}[own["quant_algo"]]
            )
    if has_cache:
        checkpoint.kv_scales((".k_proj.k_scale", ".v_proj.v_scale"), (), (1,))
        assert checkpoint.decoded.kv_scales, "the KV scales would silently be 1"


def _nvfp4_module(checkpoint, module, rounds_inputs):
    packed = checkpoint.take(f"{module}.weight", torch.uint8).long()
    nibbles = torch.stack([packed % 16, packed // 16], -1).flatten(1)
    codes = FP4_SIZES[nibbles % 8] * torch.where(nibbles < 8, 1, -1)
    scale = checkpoint.scale(f"{module}.weight_scale", (len(codes), codes.shape[1] / 16), dtype=FP8)
    global_scale = checkpoint.scale(f"{module}.weight_scale_2", ())
    input_scale = checkpoint.scale(f"{module}.input_scale", ()) if rounds_inputs else None
    checkpoint.restore_nvfp4(module, codes, scale, global_scale, input_scale)
