"""Implements routed experts in PyTorch, in the same three steps as vLLM's Triton backend."""

from collections.abc import Callable

import torch
from torch.nn import functional

_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
}


class _Experts:
    def run(
        self,
        output: torch.Tensor,
        values: torch.Tensor,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        gate_up_bias: torch.Tensor | None,
        down_bias: torch.Tensor | None,
        router_weights: torch.Tensor,
        ids: torch.Tensor,
        weighted_already: bool,
        kind: str,
        instruction_set: str,
    ) -> None:
        tokens, top_k = ids.shape
        projected = _matmul(values.repeat_interleave(top_k, 0), ids, gate_up, gate_up_bias)
        activated = projected.new_empty(len(projected), projected.shape[1] // 2)
        self.activation(kind, activated, projected)
        results = _matmul(activated, ids, down, down_bias).view(tokens, top_k, -1).float()
        output.copy_((results if weighted_already else results * router_weights[..., None]).sum(1))

    def activation(self, kind: str, output: torch.Tensor, projected: torch.Tensor) -> None:
        """Applies the gated activation. `hooks.experts` wraps this method, as it does on a GPU."""
        if kind not in _GATES:
            raise NotImplementedError(f"experts with {kind} need a GPU: set engine.device: cuda")
        gate, up = projected.chunk(2, dim=-1)
        torch.mul(_GATES[kind](gate), up, out=output)


def _matmul(
    rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, biases: torch.Tensor | None
) -> torch.Tensor:
    """Row `i` goes through the expert that the flattened `ids` name at `i`."""
    result = rows.new_zeros(len(rows), weights.shape[1])
    for expert, weight in enumerate(weights):
        routed = ids.flatten() == expert
        bias = None if biases is None else biases[expert]
        result[routed] = functional.linear(rows[routed], weight, bias)
    return result


EXPERTS = _Experts()
