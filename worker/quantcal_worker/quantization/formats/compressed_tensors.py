"""The compressed-tensors format. A `kv_cache_scheme` in it turns vLLM's FP8 cache on.

The library of that name takes seconds to import, so only the tests read our checkpoints with it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Final

import torch

from quantcal_api.schemes import QuantDType, QuantizationArgs, QuantizationScheme
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import decoder_spellings, experts_of, tower_of
from quantcal_worker.quantization.formats.base import (
    Document,
    Format,
    InputScale,
    Linear,
    Quantized,
    TensorSpec,
)
from quantcal_worker.quantization.plan import FusedModule, QuantizationPlan

_KV_STRATEGIES: Final = {"per-tensor": "tensor", "per-head": "attn_head"}
_SCALE_DTYPES: Final = {"float8_e4m3fn": "torch.float8_e4m3fn", "float8_e8m0fnu": "torch.uint8"}
_MXFP4_EXPERT_TILE: Final = 128
"""On Blackwell, vLLM lays the experts' scales out in tiles of this side, and pads no weights."""
_ROUTED_EXPERTS: Final = r"re:.*\.experts\.\d+\..*"
_MXFP4_EXPERTS: Final[Document] = {
    "targets": [_ROUTED_EXPERTS],
    "format": "mxfp4-pack-quantized",
    "weights": {
        "num_bits": 4,
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.uint8",
    },
    # With any other inputs, vLLM picks a method that has no biases. Marlin leaves them in 16 bits.
    "input_activations": {
        "num_bits": 8,
        "type": "float",
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        "dynamic": True,
    },
}


class CompressedTensors(Format):
    HOLDS_MXFP4_EXPERTS = True

    def config(self, plan: QuantizationPlan) -> Document:
        targets = _targets(plan)
        compressors = {_compressor(scheme) for scheme in targets}
        is_mixed = len(compressors) > 1
        groups = [
            _config_group(scheme, own) | ({"format": _compressor(scheme)} if is_mixed else {})
            for scheme, own in targets.items()
        ]
        if plan.has_mxfp4_experts:
            groups.insert(0, _MXFP4_EXPERTS)
        kv_cache = None
        if strategy := plan.kv_cache.get("k"):
            fp8 = QuantizationArgs(dtype=QuantDType.FP8, strategy="tensor")
            kv_cache = _arguments(fp8) | {"strategy": _KV_STRATEGIES[strategy]}
        return {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "mixed-precision" if is_mixed else compressors.pop(),
                "quantization_status": "compressed",
                "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
                "ignore": list(dict.fromkeys(_ignore_entries(plan))),
                "kv_cache_scheme": kv_cache,
            }
        }

    def unsupported_reason(self, plan: QuantizationPlan, family: Family) -> str | None:
        if any(_is_packed(each.scheme) and each.scheme.input_activations for each in plan.groups):
            # `cutlass_pack_scale_fp8` copies the scales on the default CUDA stream, and does not
            # wait for vLLM's own stream to write them. tests/gpu/test_streams.py shows it.
            return (
                "is refused for w4a8: vLLM 0.35 has a race while it loads such weights, and then "
                "serves noise with no error. Use w4a16 for the same size, fp8-dynamic for FP8 "
                "arithmetic, or the slimquant format for Hygon's SGLang"
            )
        if len(set(plan.kv_cache.values())) > 1:
            return "needs the same granularity for keys and values"
        return None

    def shard_multiples(self, module: FusedModule) -> tuple[int, int]:
        is_mxfp4 = _compressor(module.scheme) == "mxfp4-pack-quantized"
        if is_mxfp4 and experts_of(module.name):
            return _MXFP4_EXPERT_TILE, _MXFP4_EXPERT_TILE
        return super().shard_multiples(module)

    def scale_dtype(self, linear: Linear) -> torch.dtype:
        return linear.model_dtype if _is_packed(linear.scheme) else torch.float32

    def input_scale(self, args: QuantizationArgs) -> InputScale:
        if args.strategy == "tensor_group":
            return InputScale("input_global_scale", is_reciprocal=True)
        return super().input_scale(args)

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        tensors = super().tensors(linear)
        if linear.scheme.weights.dtype is QuantDType.FP4:
            tensors["weight_packed"] = tensors.pop("weight")
        if linear.scheme.weights.strategy == "tensor_group":
            tensors["weight_global_scale"] = TensorSpec(
                torch.float32, (1,), lambda q: 1 / torch.tensor([q.global_scale])
            )
        if not _is_packed(linear.scheme):
            return tensors
        del tensors["weight"]
        bits = linear.scheme.weights.dtype.num_bits
        words = (linear.rows, linear.columns * bits // 32)
        return tensors | {
            "weight_packed": TensorSpec(torch.int32, words, lambda q: pack(q.weight, bits)),
            "weight_scale": tensors["weight_scale"]._replace(dtype=linear.model_dtype),
            "weight_shape": TensorSpec(torch.int64, (2,), lambda q: torch.tensor(q.weight.shape)),
        }

    def read(self, scheme: QuantizationScheme, tensors: Mapping[str, torch.Tensor]) -> Quantized:
        if _is_packed(scheme):
            weight = _unpack(tensors["weight_packed"], scheme.weights.dtype.num_bits)
            tensors = {**tensors, "weight": weight}
        elif scheme.weights.dtype is QuantDType.FP4:
            tensors = {**tensors, "weight": tensors["weight_packed"]}
        values = super().read(scheme, tensors)
        divisor = tensors.get("weight_global_scale", 1)
        return replace(values, weight_scale=values.weight_scale / divisor)


def pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs values into 32-bit words, each offset to be unsigned, the first in the lowest bits."""
    unsigned, each = values.view(torch.uint8) + (1 << bits - 1), 8 // bits
    packed = unsigned[:, ::each]
    for place in range(1, each):
        packed = packed | unsigned[:, place::each] << place * bits
    # safetensors and every supported processor are little-endian.
    return packed.contiguous().view(torch.int32)


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    packed = words.view(torch.uint8)
    fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return (torch.stack(fields, dim=-1).flatten(1) - (1 << bits - 1)).view(torch.int8)


def _is_packed(scheme: QuantizationScheme) -> bool:
    """vLLM reads integers as they are only in W8A8."""
    dtype = scheme.weights.dtype
    return not dtype.is_float and (dtype.num_bits < 8 or not scheme.input_activations)


def _compressor(scheme: QuantizationScheme) -> str:
    weights = scheme.weights
    if weights.strategy == "tensor_group":
        return "nvfp4-pack-quantized"
    if weights.scale_dtype:
        return "mxfp4-pack-quantized" if weights.dtype is QuantDType.FP4 else "mxfp8-quantized"
    if weights.dtype.is_float:
        return "float-quantized"
    return "pack-quantized" if _is_packed(scheme) else "int-quantized"


def _ignore_entries(plan: QuantizationPlan) -> Iterator[str]:
    for module in plan.ignore_list:
        if tower := tower_of(module):
            # Each loader has names of its own for the modules in a tower.
            yield rf"re:.*\b{re.escape(tower.rpartition('.')[2])}\b.*"
        elif module not in plan.kept_experts:
            yield module
        elif not plan.has_mxfp4_experts:
            # vLLM asks about the first expert's projections, whatever the tensors are called.
            yield _everything_in(module)


def _targets(plan: QuantizationPlan) -> dict[QuantizationScheme, list[str]]:
    """The commonest scheme targets a class, over which the names of the others' modules win.

    So a module that a loader knows by another name fails to load, and never passes for a plain one.
    """
    experts = {own: each.scheme for n, each in plan.modules.items() if (own := experts_of(n))}
    others = [each for name, each in plan.modules.items() if not experts_of(name)]
    [(usual, _)] = Counter([each.scheme for each in others] or experts.values()).most_common(1)
    targets = defaultdict[QuantizationScheme, list[str]](list)
    if len(kinds := set(experts.values())) == 1:
        targets[kinds.pop()] += [] if usual in experts.values() else [_ROUTED_EXPERTS]
    else:
        # transformers reads all experts in the first of these schemes. It would take wider values
        # for narrower ones in silence, and fails the other way round.
        for name, scheme in sorted(experts.items(), key=lambda e: -e[1].weights.dtype.num_bits):
            targets[scheme] += map(_everything_in, decoder_spellings(name))
            targets[scheme] += plan.aliases.get(name, ())
    for module in others:
        names = dict.fromkeys([*module.members, *plan.aliases.get(module.name, [module.name])])
        if module.scheme != usual:
            targets[module.scheme] += (each for name in names for each in decoder_spellings(name))
    targets[usual].append("Linear")
    return targets


def _everything_in(module: str) -> str:
    return rf"re:{re.escape(module)}\..*"


def _config_group(scheme: QuantizationScheme, targets: list[str]) -> Document:
    inputs = scheme.input_activations and _arguments(scheme.input_activations)
    return {"targets": targets, "weights": _arguments(scheme.weights), "input_activations": inputs}


def _arguments(args: QuantizationArgs) -> Document:
    scale_dtype = {"scale_dtype": _SCALE_DTYPES[args.scale_dtype]} if args.scale_dtype else {}
    return {
        "num_bits": args.dtype.num_bits,
        "type": "float" if args.dtype.is_float else "int",
        "strategy": args.strategy,
        "symmetric": True,
        "dynamic": args.dynamic,
        **args.model_dump(
            mode="json",
            include={"group_size", "block_structure"},
            exclude_none=True,
            by_alias=False,
        ),
        **scale_dtype,
    }
