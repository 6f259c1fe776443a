"""Implements in PyTorch the operators of Mamba2 layers, such as Nemotron-H's.

The names `x`, `dt`, `A`, `B`, `C`, `D` and `z` are those of vLLM and the Mamba paper.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch.nn import functional

from quantcal_worker.engine.cpu.recurrence import convolve, scan


def prefill(
    output: torch.Tensor,
    states: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    d: torch.Tensor | None,
    z: torch.Tensor | None,
    starts: torch.Tensor,
) -> None:
    """Advances each sequence's entry in `states` over its tokens."""
    for sequence, (start, stop) in enumerate(pairwise(starts.tolist())):
        rows = slice(start, stop)
        values = x[rows].float()
        result, states[sequence] = scan(
            c[rows], b[rows], values * dt[rows, :, None], dt[rows] * a, states[sequence]
        )
        if d is not None:
            result += values * d.reshape(len(d), -1)
        output[rows] = result if z is None else result * functional.silu(z[rows].float())


def decode(
    cache: torch.Tensor,
    x: torch.Tensor,
    dt: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    d: torch.Tensor | None,
    z: torch.Tensor | None,
    dt_bias: torch.Tensor,
    softplus: bool,
    sources: torch.Tensor,
    targets: torch.Tensor,
    null_block: int,
    output: torch.Tensor,
    accepted: torch.Tensor | None,
    starts: torch.Tensor | None,
) -> None:
    """Advances each sequence by one token. vLLM repeats a head's `dt` and `A` for its channels."""
    if a.stride()[1:] != (0, 0):
        raise NotImplementedError("Mamba-1 layers need a GPU: set engine.device: cuda")
    steps = dt[..., 0].float() + dt_bias[:, 0]
    steps = functional.softplus(steps) if softplus else steps
    states = cache[_first_blocks(sources)].float()
    prefill(output, states, x, steps, a[:, 0, 0], b, c, d, z, torch.arange(len(x) + 1))
    cache[_first_blocks(targets)] = states.to(cache.dtype)


def convolve_next(
    x: torch.Tensor,
    cache: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    blocks: torch.Tensor,
    starts: torch.Tensor | None,
    null_block: int,
) -> torch.Tensor:
    """Convolves one more token of each sequence. The cache is [blocks, channels, tokens]."""
    if len(x) != len(blocks):
        # vLLM does not tell this operator how many draft tokens were accepted.
        raise NotImplementedError(
            "Mamba layers need a GPU to check draft tokens: set engine.device: cuda"
        )
    outputs = torch.empty_like(x)
    for row, block in enumerate(_first_blocks(blocks).tolist()):
        earlier = cache[block].T[: weight.shape[-1] - 1]
        window = torch.cat([earlier, x[row, None]])
        earlier.copy_(window[1:])
        output = convolve(window, weight, bias)[0]
        outputs[row] = functional.silu(output) if activation else output
    return outputs


def _first_blocks(blocks: torch.Tensor) -> torch.Tensor:
    """Returns each sequence's own block. Any others in its row are for draft tokens."""
    return blocks.reshape(len(blocks), -1)[:, 0].long()


_SCAN = "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z"
OPERATORS: dict[str, Callable[..., torch.Tensor | None]] = {
    f"mamba_chunk_scan_fwd_cpu(Tensor(a!) output, Tensor(b!) states, {_SCAN}, "
    "Tensor starts) -> ()": prefill,
    f"selective_state_update_cpu(Tensor(a!) cache, {_SCAN}, Tensor dt_bias, bool softplus, "
    "Tensor sources, Tensor targets, int null_block, Tensor(b!) output, Tensor? accepted, "
    "Tensor? starts) -> ()": decode,
    "causal_conv1d_update_cpu_vec(Tensor x, Tensor(a!) cache, Tensor weight, Tensor? bias, "
    "str? activation, Tensor blocks, Tensor? starts, int null_block) -> Tensor": convolve_next,
    # vLLM packs a convolution's weights on a CPU that has bfloat16 instructions.
    "causal_conv1d_weight_pack(Tensor weight) -> Tensor": torch.clone,
}
