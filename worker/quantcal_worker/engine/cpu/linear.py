"""Implements quantized matmuls in PyTorch. They round inputs as a GPU's kernels do.

vLLM has PyTorch kernels of its own for FP8 that is scaled by tensor or by channel.
"""

from functools import cache
from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.triton import TritonInt8ScaledMMLinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

Verdict = tuple[bool, str | None]
_PACKED_TYPES = (scalar_types.uint4b8, scalar_types.uint8b128)


class OnAnyCpu:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        return True, None


class _Int8(OnAnyCpu, TritonInt8ScaledMMLinearKernel):
    """The base class prepares the loaded weights and scales, as it does on a GPU."""

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        return config.input_symmetric, "has no zero points"

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        weight, weight_scale, scale, _, _ = self._get_layer_params(layer)
        if scale is None:
            amax = x.abs().amax(-1, keepdim=True).float()
            scale = amax.where(amax > 0, 1) / 127
        steps = (x.float() / scale).round().clamp(-128, 127)
        output: torch.Tensor = steps @ weight.float() * scale * weight_scale.flatten()
        return (output if bias is None else output + bias).to(x.dtype)


class _Fp8Blocks(OnAnyCpu, Fp8BlockScaledMMLinearKernel):
    """The base class quantizes the inputs, and names the operands A, As, B and Bs."""

    def apply_block_scaled_mm(self, **operands: torch.Tensor) -> torch.Tensor:
        rows, columns = self.weight_group_shape
        inputs = dequantized(operands["A"], operands["As"], 1, columns)
        return inputs @ dequantized(operands["B"], operands["Bs"], rows, columns).T


class _PackedWeights(OnAnyCpu, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return -1

    @classmethod
    def can_implement(cls, config: Any) -> Verdict:
        fits = config.weight_type in _PACKED_TYPES and config.group_size > 0
        return fits and not config.zero_points, "takes only symmetric groups of integers"

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        for name in (self.w_q_name, self.w_s_name):
            self._transform_param(
                layer, name, lambda held: permute_param_layout_(held, input_dim=1, output_dim=0)
            )

    def apply_weights(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        packed, scales, _ = self._get_weight_params(layer)
        kind = self.config.weight_type
        steps = unpack_quantized_values_into_int32(packed, kind, packed_dim=1) - kind.bias
        weight = dequantized(steps, scales, 1, self.config.group_size)
        return functional.linear(x, weight.to(x.dtype), bias)


def dequantized(
    values: torch.Tensor, scales: torch.Tensor, rows: int, columns: int
) -> torch.Tensor:
    """Each scale covers `rows` by `columns` values, or fewer at an edge."""
    spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return values.float() * spread[: values.shape[0], : values.shape[1]]


@cache
def register_kernels() -> None:
    for kind, kernel in {"int8": _Int8, "fp8_block": _Fp8Blocks, "mp": _PackedWeights}.items():
        register_linear_kernel(kernel, PlatformEnum.CPU, kind)
