"""Implements in PyTorch the core of a gated delta net layer, such as Qwen3.5's.

vLLM's own `cpu_gdn_attention_core` refuses float32, and calls different compiled kernels on
different CPUs. So this replaces the whole operator. The layer still runs its projections and norm.
"""

from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from quantcal_worker.engine.cpu.recurrence import convolve, scan

_NORM_EPSILON = 1e-6


def replace_core() -> None:
    """Puts ours in place of the function that vLLM registers when it builds the first layer."""
    gdn_attention.cpu_gdn_attention_core = _core


def _core(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: LayerNameType,
) -> None:
    context = get_forward_context()
    if context.attn_metadata is not None:  # Otherwise this is a profiling pass.
        layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
        run_batch(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out)


def run_batch(
    layer: Any,
    batch: Any,
    inputs: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    output: torch.Tensor,
) -> None:
    """Runs every sequence of a batch, and updates its blocks in the layer's two caches."""
    histories, states = layer.kv_cache
    histories = histories.mT if is_conv_state_dim_first() else histories
    reach = layer.conv1d.weight.shape[-1] - 1
    log_decays = -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)
    rates = b.float().sigmoid()

    for number, rows in enumerate(_rows(batch.non_spec_query_start_loc, batch.non_spec_token_indx)):
        block = int(batch.non_spec_state_indices_tensor[number])
        if batch.has_initial_state is not None and not batch.has_initial_state[number]:
            histories[block], states[block] = 0, 0
        window = torch.cat([histories[block, :reach], inputs[rows]])
        histories[block, :reach] = window[-reach:]
        result, states[block] = scan(
            *_heads(layer, window), log_decays[rows], states[block], rates[rows]
        )
        output[rows] = result.to(output.dtype)

    # Any draft token may be rejected, so the state after each token goes in a block of its own.
    # The next step resumes after the last token that was accepted.
    for number, rows in enumerate(_rows(batch.spec_query_start_loc, batch.spec_token_indx)):
        blocks = batch.spec_state_indices_tensor[number].tolist()
        last = int(batch.num_accepted_tokens[number]) - 1
        window = torch.cat([histories[blocks[0], last : last + reach], inputs[rows]])
        histories[blocks[0], : len(window) - 1] = window[1:]
        state = states[blocks[last]]
        for step, row in enumerate(rows.split(1)):
            heads = _heads(layer, window[step : step + reach + 1])
            result, state = scan(*heads, log_decays[row], state, rates[row])
            output[row], states[blocks[step]] = result.to(output.dtype), state


def _rows(starts: torch.Tensor | None, order: torch.Tensor | None) -> list[torch.Tensor]:
    """Returns each sequence's rows in the batch. Without `order` the sequences lie in turn."""
    if starts is None:
        return []
    order = torch.arange(int(starts[-1])) if order is None else order.long()
    return [order[start:stop] for start, stop in pairwise(starts.tolist())]


def _heads(layer: Any, window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the queries, keys and values, each as [tokens, heads, head size]."""
    mixed = functional.silu(convolve(window, layer.conv1d.weight, layer.conv1d.bias))
    width = layer.key_dim // layer.tp_size
    directions = mixed[:, : 2 * width].unflatten(1, (-1, layer.head_k_dim))
    directions = directions * (directions.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()
    queries, keys = directions.chunk(2, dim=1)
    values = mixed[:, 2 * width :].unflatten(1, (-1, layer.head_v_dim))
    return queries * layer.head_k_dim**-0.5, keys, values
