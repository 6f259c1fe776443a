"""ModelSlim's W8A8 types, as Ascend's loader and integer kernels use them."""

from functools import partial

import torch

from tests.support.decoding.inputs import as_int8, int8_by_token, token_scale
from tests.support.decoding.names import EXPERT, experts_or_itself, on_expert_zero


def read(checkpoint, description):
    assert not checkpoint.left.keys() - description.keys(), "the description omits tensors"
    for module in checkpoint.linears:
        kind = description[f"{on_expert_zero(module)}.weight"]
        assert kind == description[f"{module}.weight"]
        if EXPERT.fullmatch(module):
            assert kind in ("FLOAT", "W8A8_DYNAMIC"), f"{module} cannot load"
            if checkpoint.config["model_type"] not in ("deepseek_v3", "kimi_k2", "qwen3_moe"):
                assert description.get(f"{experts_or_itself(module)}.weight") == kind
        if kind != "FLOAT":
            assert description.get(f"{module}.bias", "FLOAT") == "FLOAT"
            _ascend_module(checkpoint, module, kind)


def _ascend_module(checkpoint, module, kind):
    """Scales are rounded to the model's type, as the loader holds them."""
    assert kind in ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX")
    decoded, codes = checkpoint.decoded, checkpoint.take(f"{module}.weight", torch.int8)
    rows, columns = codes.shape
    bias = 0
    if f"{module}.bias" in checkpoint.left:
        bias = checkpoint.take(f"{module}.bias", torch.float32, (rows,))
        bias = decoded.state[f"{module}.bias"] = bias.to(checkpoint.dtype).float()
    if kind != "W8A8" or f"{module}.weight_scale" in checkpoint.left:
        scale = checkpoint.scale(f"{module}.weight_scale", (rows, 1)).to(checkpoint.dtype).float()
        assert (scale > 0).all(), f"{module}.weight_scale vanishes in {checkpoint.dtype}"
    if kind != "W8A8" or f"{module}.weight_offset" in checkpoint.left:
        assert not checkpoint.take(f"{module}.weight_offset", torch.float32, (rows, 1)).any()
    if kind != "W8A8":
        decoded.dynamic[module] = partial(
            ascend_dynamic, codes=codes, weight_scale=scale, bias=bias
        )
        inputs = int8_by_token
    if kind != "W8A8_DYNAMIC":
        step = checkpoint.input_scale(module, (1,)).to(checkpoint.dtype).float()
        assert step > 0, f"{module}.input_scale vanishes in {checkpoint.dtype}"
        offset = checkpoint.take(f"{module}.input_offset", torch.float32, (1,))
        assert offset == offset.round().clamp(-128, 127)
        if checkpoint.dtype == torch.float16:
            bits = checkpoint.take(f"{module}.deq_scale", torch.int64, (rows,))
            assert ((bits > 0) & (bits < 0x7F800000)).all(), f"{module}.deq_scale is no float32"
            deq_scale = bits.int().view(torch.float32)
        else:
            deq_scale = checkpoint.scale(f"{module}.deq_scale", (rows,))
        quant_bias = checkpoint.take(f"{module}.quant_bias", torch.int32, (rows,))
        decoded.static[module] = partial(
            ascend_static,
            codes=codes,
            input_scale=step,
            input_offset=offset,
            deq_scale=deq_scale,
            quant_bias=quant_bias,
        )
        inputs = partial(as_int8, scale=step, offset=offset)
        if kind == "W8A8":  # Its formula reads neither weight_scale nor bias.
            scale = deq_scale / step
            real_bias = (quant_bias + offset * codes.sum(1)) * deq_scale
            if f"{module}.bias" in decoded.state or real_bias.any():
                decoded.state[f"{module}.bias"] = real_bias
    checkpoint.restore(module, codes, scale, (1, columns), inputs)


def ascend_static(x, codes, input_scale, input_offset, deq_scale, quant_bias):
    quantized = (x / input_scale + input_offset).round().clamp(-128, 127)
    return ((quantized.double() @ codes.double().T + quant_bias) * deq_scale).float()


def ascend_dynamic(x, codes, weight_scale, bias):
    step = token_scale(x, 127)
    products = (x / step).round().double() @ codes.double().T
    return (products * step * weight_scale.flatten() + bias).float()
