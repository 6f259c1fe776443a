"""compressed-tensors, by that library's own config, matching and unpacking."""

from functools import partial

import torch

from tests.support.decoding.checkpoint import block_counts
from tests.support.decoding.inputs import (
    FP8,
    as_fp4,
    as_fp8,
    as_int8,
    as_mx,
    fp8_by_group,
    fp8_by_token,
    int8_by_token,
)
from tests.support.decoding.names import EXPERT, on_expert_zero

MICROSCALED = {
    "nvfp4-pack-quantized": (4, "tensor_group", 16, FP8),
    "mxfp4-pack-quantized": (4, "group", 32, torch.uint8),
    "mxfp8-quantized": (8, "group", 32, torch.uint8),
}


def read(checkpoint, quantization):
    # It imports transformers, which takes seconds.
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_name

    config = QuantizationConfig.model_validate(quantization)
    assert config.quantization_status == "compressed"
    for module in checkpoint.linears:
        name = on_expert_zero(module)
        if any(match_name(name, rule) for rule in config.ignore or ()):
            continue
        groups = [
            group
            for group in config.config_groups.values()
            if any(target == "Linear" or match_name(name, target) for target in group.targets)
        ]
        assert groups, f"{module} is neither a target nor ignored"
        # A target that names the module wins over its class.
        group = max(groups, key=lambda each: any(match_name(name, t) for t in each.targets))
        form = group.format or config.format
        read_module = _microscaled_module if form in MICROSCALED else _compressed_module
        read_module(checkpoint, module, group, form)
    if kv := config.kv_cache_scheme:
        assert (kv.num_bits, kv.type, kv.symmetric, kv.dynamic) == (8, "float", True, False)
        heads = checkpoint.config["num_key_value_heads"]
        shapes = {"tensor": [(1,)], "attn_head": [(heads,), (heads, 1, 1)]}[kv.strategy]
        checkpoint.kv_scales((".self_attn.k_scale", ".self_attn.v_scale"), *shapes)
        assert checkpoint.decoded.kv_scales, "the KV scales would silently be 1"


def _microscaled_module(checkpoint, module, group, form):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    weights, inputs = group.weights, group.input_activations
    for args in filter(None, (weights, inputs)):
        stated = (args.num_bits, args.strategy, args.group_size, args.scale_dtype)
        assert (args.type, args.symmetric, stated) == ("float", True, MICROSCALED[form])
    bits, _, size, scale_dtype = MICROSCALED[form]
    if bits == 4:
        packed = checkpoint.take(f"{module}.weight_packed", torch.uint8)
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    else:
        codes = checkpoint.take(f"{module}.weight", FP8)
    shape = (len(codes), codes.shape[1] / size)
    scale = checkpoint.scale(f"{module}.weight_scale", shape, dtype=scale_dtype)

    if scale_dtype == torch.uint8:
        assert inputs.dynamic is True
        round_to, largest = (as_fp4, 6) if bits == 4 else (as_fp8, 448)
        quantize = partial(as_mx, round_to=round_to, largest=largest)
        checkpoint.restore(module, codes, 2 ** (scale - 127), (1, size), quantize)
        return
    input_scale = None
    if inputs:
        assert inputs.dynamic == "local"
        input_scale = 1 / checkpoint.scale(f"{module}.input_global_scale", (1,))
    global_scale = 1 / checkpoint.scale(f"{module}.weight_global_scale", (1,))
    checkpoint.restore_nvfp4(module, codes, scale, global_scale, input_scale)


def _compressed_module(checkpoint, module, group, form):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    weights, inputs = group.weights, group.input_activations
    assert weights.symmetric
    assert not weights.dynamic
    kinds = {"float-quantized": ["float8"], "int-quantized": ["int8"]}
    assert f"{weights.type}{weights.num_bits}" in kinds.get(form, ["int4", "int8"])
    if form == "pack-quantized":
        rows, columns = checkpoint.take(f"{module}.weight_shape", torch.int64, (2,)).tolist()
        words = (rows, -(-columns * weights.num_bits // 32))
        packed = checkpoint.take(f"{module}.weight_packed", torch.int32, words)
        codes = unpack_from_int32(packed, weights.num_bits, torch.Size((rows, columns)))
        assert f"{module}.weight" not in checkpoint.left
    else:
        codes = checkpoint.take(f"{module}.weight", FP8 if weights.type == "float" else torch.int8)
        rows, columns = codes.shape

    if weights.strategy == "tensor":
        tile, shape = (rows, columns), (1,)
    elif weights.strategy == "channel":
        tile, shape = (1, columns), (rows, 1)
    elif weights.strategy == "group":
        assert columns % weights.group_size == 0, f"the group does not divide {module}"
        tile, shape = (1, weights.group_size), (rows, columns // weights.group_size)
    else:
        assert (weights.strategy, weights.block_structure) == ("block", [128, 128])
        tile, shape = (128, 128), block_counts(codes.shape)
    dtype = checkpoint.dtype if form == "pack-quantized" else torch.float32
    # The kernels of W4A16 multiply by a 16-bit float, whatever its sign.
    signed = form == "pack-quantized" and weights.num_bits == 4 and not inputs
    scale = checkpoint.scale(f"{module}.weight_scale", shape, dtype=dtype, signed=signed)

    if inputs and EXPERT.fullmatch(module) and weights.num_bits == 8:
        served = {("float", "tensor", False), ("float", "channel", True), ("float", "block", True)}
        served.add(("int", "channel", True))
        assert (weights.type, weights.strategy, inputs.dynamic) in served, f"{module} cannot load"
    checkpoint.restore(module, codes, scale, tile, _compressed_inputs(checkpoint, module, inputs))


def _compressed_inputs(checkpoint, module, inputs):
    if inputs is None:
        return None
    assert inputs.num_bits == 8
    if inputs.dynamic:
        assert inputs.symmetric
        return {
            ("float", "token", None): fp8_by_token,
            ("float", "group", 128): fp8_by_group,
            ("int", "token", None): int8_by_token,
        }[inputs.type, inputs.strategy, inputs.group_size]
    assert inputs.strategy == "tensor"
    scale = checkpoint.input_scale(module, (1,))
    if inputs.type == "float":
        return partial(as_fp8, scale=scale)
    if inputs.symmetric:
        return partial(as_int8, scale=scale)
    offset = checkpoint.take(f"{module}.input_zero_point", torch.int8, (1,))
    return partial(as_int8, scale=scale, offset=offset.float())
