"""PyTorch forms of the compiled operators that vLLM calls as `torch.ops._C`."""

from collections.abc import Callable
from functools import cache

import torch

from quantcal_worker import fp8


def _bind_memory(nodes: list[int]) -> None:
    """The original pins memory to NUMA nodes, which only affects speed."""


def _quantize_fp8(
    output: torch.Tensor,
    values: torch.Tensor,
    scale: torch.Tensor,
    group: list[int] | None = None,
) -> None:
    if scale.numel() > 1:
        scale = scale.flatten().repeat_interleave(values.shape[-1] // scale.numel())
    output[: len(values)] = fp8.quantize(values, scale)


def _activate_to_fp8(output: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    gate, up = values.chunk(2, dim=-1)
    output.copy_(fp8.quantize(torch.nn.functional.silu(gate) * up, scale))


_OPERATORS: dict[str, Callable[..., None]] = {
    "init_cpu_memory_env(int[] nodes) -> ()": _bind_memory,
    "static_scaled_fp8_quant(Tensor(a!) output, Tensor values, Tensor scale, "
    "int[]? group=None) -> ()": _quantize_fp8,
    "silu_and_mul_quant(Tensor(a!) output, Tensor values, Tensor scale) -> ()": _activate_to_fp8,
}


@cache
def register_operators() -> torch.library.Library:
    """The cache also keeps the library alive, and with it the operators."""
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in _OPERATORS.items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    return library
