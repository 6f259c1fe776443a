"""Implements GPTQ's turns inside each block as one Triton kernel.

In PyTorch each turn takes several launches, and a GPU then mostly waits for the host.
"""

import torch
import triton
import triton.language as tl

from quantcal_api.schemes import QuantDType

_ROWS = 32
_FLOAT_FORMATS = {QuantDType.FP8: (3, -6), QuantDType.FP4: (1, 0)}
"""The bits of each type's mantissa, and its least exponent."""
_INTEGERS = (8, 8)
"""The integers below 2**9 are the values of such a type."""


def take_turns(
    work: torch.Tensor, scales: torch.Tensor, error_weights: torch.Tensor, dtype: QuantDType
) -> torch.Tensor:
    blocks, width, rows = work.shape
    work, scales = work.contiguous(), scales.expand_as(work)
    stored = torch.empty_like(work)
    _turns_kernel[(triton.cdiv(rows, _ROWS), blocks)](
        work,
        scales,
        error_weights.contiguous(),
        stored,
        rows,
        *scales.stride(),
        width,
        triton.next_power_of_2(width),
        _ROWS,
        dtype.min,
        dtype.max,
        *_FLOAT_FORMATS.get(dtype, _INTEGERS),
        num_warps=1,
    )
    return stored


@triton.jit
def _nearest(steps: tl.tensor, mantissa: tl.constexpr, least_exponent: tl.constexpr) -> tl.tensor:
    """Rounds with ties to even, by adding a number whose last bit is worth one step."""
    exponent = tl.maximum((steps.to(tl.int32, bitcast=True) >> 23) & 0xFF, 127 + least_exponent)
    large = (((exponent + 23 - mantissa) << 23) | 0x400000).to(tl.float32, bitcast=True)
    return steps + large - large


@triton.jit
def _turns_kernel(
    work: tl.tensor,
    scales: tl.tensor,
    error_weights: tl.tensor,
    stored: tl.tensor,
    rows: tl.tensor,
    scale_block_stride: tl.tensor,
    scale_turn_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    width: tl.constexpr,
    lanes: tl.constexpr,
    tile_rows: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
    mantissa: tl.constexpr,
    least_exponent: tl.constexpr,
) -> None:
    block = tl.program_id(1).to(tl.int64)
    # Past the end the last row is rounded again, to the same values.
    row = tl.minimum(tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), rows - 1)
    turns = tl.arange(0, lanes)
    scales += block * scale_block_stride + row.to(tl.int64) * scale_row_stride
    errors = tl.zeros((lanes, tile_rows), tl.float32)
    for turn in range(width):
        column = block * width + turn
        weight = tl.load(work + column * rows + row)
        scale = tl.load(scales + turn * scale_turn_stride)
        shares = tl.load(error_weights + column * width + turns, mask=turns < width, other=0)
        steps = tl.div_rn(weight + tl.sum(errors * shares[:, None], 0), scale)
        # A NaN must stay one, so that the writer finds it.
        steps = tl.where(steps < low, low, tl.where(steps > high, high, steps))
        rounded = _nearest(steps, mantissa, least_exponent)
        tl.store(stored + column * rows + row, rounded)
        errors = tl.where(turns[:, None] == turn, (weight - rounded * scale)[None, :], errors)
