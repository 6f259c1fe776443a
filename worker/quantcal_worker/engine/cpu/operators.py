"""Implements in PyTorch the compiled operators that vLLM calls as `torch.ops._C`."""

from collections.abc import Callable
from functools import cache

import torch

from quantcal_worker.common import fp8
from quantcal_worker.engine.cpu import mamba


def _bind_memory(nodes: list[int]) -> None:
    """Does nothing. vLLM's operator pins memory to NUMA nodes, which only affects speed."""


def _quantize_fp8(
    output: torch.Tensor, values: torch.Tensor, scale: torch.Tensor, group: list[int] | None = None
) -> None:
    if scale.numel() > 1:
        scale = scale.flatten().repeat_interleave(values.shape[-1] // scale.numel())
    output[: len(values)] = fp8.quantize(values, scale)


def _activate_to_fp8(output: torch.Tensor, values: torch.Tensor, scale: torch.Tensor) -> None:
    gate, up = values.chunk(2, dim=-1)
    output.copy_(fp8.quantize(torch.nn.functional.silu(gate) * up, scale))


def _never_called(output: torch.Tensor, values: torch.Tensor) -> None:
    """vLLM's layer looks this operator up as it is built, and then runs its PyTorch form."""
    raise NotImplementedError("this activation's kernel needs a GPU")


def _attend_to_latents(
    output: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    block_tables: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    """Runs MLA for one-token queries. A cache entry is the key, and its first part the value."""
    block_size = cache.shape[1]
    for request, length in enumerate(lengths.tolist()):
        positions = torch.arange(length)
        blocks = block_tables[request, positions // block_size].long()
        entries = cache[blocks, positions % block_size].float()
        weights = torch.softmax(scale * queries[request].float() @ entries.T, dim=-1)
        output[request] = weights @ entries[:, : output.shape[-1]]


_OPERATORS: dict[str, Callable[..., None]] = {
    "init_cpu_memory_env(int[] nodes) -> ()": _bind_memory,
    "static_scaled_fp8_quant(Tensor(a!) output, Tensor values, Tensor scale, "
    "int[]? group=None) -> ()": _quantize_fp8,
    "silu_and_mul_quant(Tensor(a!) output, Tensor values, Tensor scale) -> ()": _activate_to_fp8,
    **{
        f"gelu_{form}(Tensor(a!) output, Tensor values) -> ()": _never_called
        for form in ("new", "fast", "quick")
    },
    "mla_decode_kvcache(Tensor(a!) output, Tensor queries, Tensor cache, float scale, "
    "Tensor block_tables, Tensor lengths) -> ()": _attend_to_latents,
}


@cache
def register_operators() -> torch.library.Library:
    """Registers the operators once. They last as long as `@cache` keeps the library alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    for schema, function in (_OPERATORS | mamba.OPERATORS).items():
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    return library
