"""Compares a source's quantization_config with its tensors.

Where they disagree, a loader casts the weights or makes up their scales, in silence.
"""

import re
from collections.abc import Mapping
from typing import Final

from quantcal_worker.common.errors import and_more
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.names import split_model_layer
from quantcal_worker.storage.safetensors import StoredTensor

_FLOATS: Final = ("BF16", "F16", "F32", "F64")
_OF_A_QUANTIZED_MODULE: Final = (
    *(".qweight", "weight_packed", "_proj_blocks"),
    *(".weight_scale", "_scale_inv"),
)
_PROJECTION: Final = re.compile(r".+\.(([qkvo]|q_[ab]|kv_b|gate|up|down)_proj|w[123])\.weight")


def quantization_mismatch(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> str | None:
    """Describes how the quantization_config and the tensors disagree, if they do."""
    quantized = sorted(
        name
        for name, tensor in tensors.items()
        if name.endswith(_OF_A_QUANTIZED_MODULE)
        or tensor.dtype.startswith("F8")
        or (name.endswith(".weight") and tensor.dtype not in _FLOATS)
    )
    if quantized and not config.quantization:
        return (
            f"is quantized already, as {quantized[0]} shows, but its config has no "
            "quantization_config: use its 16-bit or block-FP8 original"
        )
    if config.quantization and not quantized:
        return (
            "is quantized already by its quantization_config, but none of its tensors is. If the "
            "weights were restored to 16 bits, remove quantization_config from config.json"
        )
    return _block_fp8_mismatch(config, tensors) if config.fp8_block_width else None


def _block_fp8_mismatch(config: ModelConfig, tensors: Mapping[str, StoredTensor]) -> str | None:
    settings = config.quantization or {}
    rules = settings.get("ignored_layers") or settings.get("modules_to_not_convert") or ()
    spared = set(map(str, rules))
    for name, tensor in tensors.items():
        if not name.endswith(".weight"):
            continue
        is_fp8, scales = tensor.dtype == "F8_E4M3", tensors.get(f"{name}_scale_inv")
        module = name.removesuffix(".weight")
        # Some families that vLLM runs have other names for their scales.
        scaled = scales or f"{module}.scale" in tensors or f"{name}_scale" in tensors
        if is_fp8 and not (scales if config.is_tested else scaled):
            return f"has a block-FP8 quantization_config, but {name} has no weight_scale_inv"
        if scales and not is_fp8:
            return f"has a block-FP8 quantization_config, but {name} is {tensor.dtype} with scales"
        if is_fp8 and module in spared:
            return f"has {name} in FP8, but its quantization_config says that it is not converted"
        if scales:
            sizes = zip(tensor.shape, settings["weight_block_size"], strict=False)
            blocks = tuple(-(-size // int(block)) for size, block in sizes)
            if scales.shape != blocks:
                return (
                    f"has {name} with {scales.shape} block scales, but its quantization_config's "
                    f"weight_block_size gives {blocks}"
                )
    plain = [
        name
        for name, tensor in tensors.items()
        if config.is_tested
        and tensor.dtype in _FLOATS
        and (in_layer := split_model_layer(name))
        and _PROJECTION.fullmatch(in_layer[1])
        and not name.startswith(config.draft_prefixes())
        and not any(rule in name for rule in spared)
    ]
    if plain:
        return (
            f"has a block-FP8 quantization_config, but {and_more(plain)} is not FP8: list such "
            "modules in its modules_to_not_convert"
        )
    return None
