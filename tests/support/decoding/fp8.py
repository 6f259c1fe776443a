"""vLLM's own FP8 format, and AngelSlim's variant of it."""

from functools import partial

from tests.support.decoding.checkpoint import block_counts
from tests.support.decoding.inputs import FP8, as_fp8, fp8_by_group, fp8_by_token
from tests.support.decoding.names import experts_or_itself, fused_name


def read(checkpoint, quantization):
    static = {"static": True, "dynamic": False}[quantization["activation_scheme"]]
    ignored = quantization.get("ignored_layers") or quantization.get("modules_to_not_convert", [])
    skipped = {"lm_head", *map(experts_or_itself, ignored)}
    block = quantization.get("weight_block_size")
    assert block is None or (block == [128, 128] and not static)
    for module in checkpoint.linears:
        if {experts_or_itself(module), fused_name(module)} & skipped:
            continue
        codes = checkpoint.take(f"{module}.weight", FP8)
        if block:
            scale = checkpoint.scale(f"{module}.weight_scale_inv", block_counts(codes.shape))
            checkpoint.restore(module, codes, scale, block, fp8_by_group)
            continue
        scale, inputs = checkpoint.scale(f"{module}.weight_scale", (), (1,)), fp8_by_token
        if static:
            inputs = partial(as_fp8, scale=checkpoint.input_scale(module, (), (1,)))
        checkpoint.restore(module, codes, scale, codes.shape, inputs)

    if attention := checkpoint.config.get("attn_quant_config"):  # AngelSlim's
        heads = checkpoint.config["num_key_value_heads"]
        for side in "kv":
            each = attention["kv_cache_quant"][f"{side}_quant"]
            if each["scheme"] == "static":
                shapes = {"per_tensor": [(), (1,)], "per_head": [(heads,)]}[each["granularity"]]
                checkpoint.kv_scales(f".self_attn.{side}_cache.scale", *shapes)
    else:
        checkpoint.kv_scales((".self_attn.k_scale", ".self_attn.v_scale"), (), (1,))
