"""Implements routed experts in PyTorch, in the same three steps as vLLM's Triton backend."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

Activation = Callable[[torch.Tensor], torch.Tensor]
Matmul = Literal["w1", "w2"]
"""vLLM's names for the first matmul and the second."""


def _gated(function: Activation) -> Activation:
    def activate(projected: torch.Tensor) -> torch.Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return function(gate) * up

    return activate


def _gelu_tanh(values: torch.Tensor) -> torch.Tensor:
    return functional.gelu(values, approximate="tanh")


def _clamped_swiglu(projected: torch.Tensor) -> torch.Tensor:
    """gpt-oss alternates gate and up. A GPU's kernel has these constants, whatever the config."""
    gate, up = projected[:, 0::2].clamp(max=7), projected[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


_ACTIVATIONS: dict[MoEActivation, Activation] = {
    MoEActivation.SILU: _gated(functional.silu),
    MoEActivation.GELU: _gated(functional.gelu),
    MoEActivation.GELU_TANH: _gated(_gelu_tanh),
    MoEActivation.SWIGLUOAI: _clamped_swiglu,
    MoEActivation.SILU_NO_MUL: functional.silu,
    MoEActivation.GELU_NO_MUL: functional.gelu,
    MoEActivation.GELU_TANH_NO_MUL: _gelu_tanh,
    MoEActivation.RELU2_NO_MUL: lambda projected: projected.relu().square(),
}


class TorchExperts(FusedMoEExpertsModular):
    """Runs unquantized experts. The rows between the matmuls follow the flattened expert ids."""

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _always(*_: Any) -> bool:
        return True

    _supports_current_device = _supports_no_act_and_mul = _always
    _supports_quant_scheme = _supports_parallel_config = _always

    def workspace_shapes(self, tokens: int, _: int, width: int, *__: Any) -> tuple[Any, ...]:
        return (0,), (0,), (tokens, width)

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def apply(
        self,
        *,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        ids = topk_ids.flatten()
        if expert_map is not None:
            ids = expert_map[ids].where(ids >= 0, -1)
        rows = hidden_states.repeat_interleave(topk_ids.shape[1], 0)
        projected = self._matmul("w1", rows, ids, w1)
        width = self.adjust_N_for_activation(projected.shape[1], activation)
        activated = projected.new_empty(len(projected), width)
        self.activation(activation, activated, projected)
        results = self._matmul("w2", activated, ids, w2).float()
        if not apply_router_weight_on_input:
            results *= topk_weights.reshape(-1, 1)
        output.copy_(results.where(ids[:, None] >= 0, 0).unflatten(0, topk_ids.shape).sum(1))

    def activation(self, kind: MoEActivation, output: torch.Tensor, values: torch.Tensor) -> None:
        """`hooks.experts` wraps this method, as it does on a GPU."""
        if kind == MoEActivation.SILU and (limit := self.activation_config.clamp_limit):
            gate, up = values.chunk(2, dim=-1)
            values = torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], dim=-1)
        output.copy_(_ACTIVATIONS[kind](values))

    def _matmul(
        self, matmul: Matmul, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Row `i` goes through this rank's expert `ids[i]`, or through none if that is -1."""
        # A GPU never writes the rows of other ranks' experts. NaN shows up whatever reads them.
        result = rows.new_full((len(rows), weights.shape[1]), torch.nan)
        inputs, biases = self._inputs(matmul, rows), getattr(self, f"{matmul}_bias")
        for expert in ids[ids >= 0].unique().tolist():
            routed = ids == expert
            weight = self._weight(matmul, expert, weights[expert]).to(inputs)
            bias = None if biases is None else biases[expert].to(inputs)
            result[routed] = functional.linear(inputs[routed], weight, bias).to(result)
        return result

    def _inputs(self, matmul: Matmul, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def _weight(self, matmul: Matmul, expert: int, stored: torch.Tensor) -> torch.Tensor:
        return stored


@cache
def register_experts() -> None:
    # vLLM's own CPU experts ignore the expert map, and must be gated.
    unquantized.backend_to_kernel_cls = lambda _: [TorchExperts]
    check = FusedMoEConfig.__post_init__

    def allow_non_gated(config: FusedMoEConfig) -> None:
        with suppress(NotImplementedError):  # Only the last check raises this, on any CPU.
            check(config)

    FusedMoEConfig.__post_init__ = allow_non_gated
