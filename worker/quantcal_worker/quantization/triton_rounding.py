"""Implements GPTQ's turns inside each block, and the search for scales, as one Triton kernel each.

In PyTorch each turn takes several launches, and each candidate scale several passes over memory.
"""

import torch
import triton
import triton.language as tl

from quantcal_api.schemes import QuantDType

_ROWS = 32
_MOST_LANES = 128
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
        *_grid_of(dtype),
        num_warps=1,
    )
    return stored


def tile_errors(
    tiles: torch.Tensor, candidates: torch.Tensor, hessian: torch.Tensor, dtype: QuantDType
) -> torch.Tensor:
    rows, groups, width = tiles.shape
    errors = torch.empty_like(candidates := candidates.contiguous())
    _errors_kernel[(triton.cdiv(rows, _ROWS), groups)](
        tiles.contiguous(),
        candidates,
        hessian.contiguous(),
        errors,
        rows,
        groups,
        len(candidates),
        width,
        min(triton.next_power_of_2(width), _MOST_LANES),
        _ROWS,
        hessian.ndim > 1,
        *_grid_of(dtype),
    )
    return errors


def _grid_of(dtype: QuantDType) -> tuple[float, float, int, int]:
    return (dtype.min, dtype.max, *_FLOAT_FORMATS.get(dtype, _INTEGERS))


@triton.jit
def _nearest(
    steps: tl.tensor,
    low: tl.constexpr,
    high: tl.constexpr,
    mantissa: tl.constexpr,
    least_exponent: tl.constexpr,
) -> tl.tensor:
    """Rounds with ties to even, by adding a number whose last bit is worth one step."""
    # A NaN must stay one, so that the writer finds it.
    steps = tl.where(steps < low, low, tl.where(steps > high, high, steps))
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
        rounded = _nearest(steps, low, high, mantissa, least_exponent)
        tl.store(stored + column * rows + row, rounded)
        errors = tl.where(turns[:, None] == turn, (weight - rounded * scale)[None, :], errors)


@triton.jit(do_not_specialize=["rows", "groups"])
def _errors_kernel(
    tiles: tl.tensor,
    candidates: tl.tensor,
    hessian: tl.tensor,
    errors: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    lanes: tl.constexpr,
    tile_rows: tl.constexpr,
    has_blocks: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
    mantissa: tl.constexpr,
    least_exponent: tl.constexpr,
) -> None:
    """A block of the Hessian must be as wide as the lanes."""
    group, lane = tl.program_id(1), tl.arange(0, lanes)
    row = tl.minimum(tl.program_id(0) * tile_rows + tl.arange(0, tile_rows), rows - 1).to(tl.int64)
    tiles += (row * groups + group)[:, None] * width
    for candidate in range(count):
        place = (candidate * rows + row) * groups + group
        scale, error = tl.load(candidates + place), tl.zeros((tile_rows,), tl.float32)
        for start in range(0, width, lanes):
            column = start + lane
            weight = tl.load(tiles + column[None, :], mask=column[None, :] < width, other=0)
            steps = weight * (1 / scale)[:, None]
            misses = _nearest(steps, low, high, mantissa, least_exponent) - steps
            if has_blocks:
                block = tl.load(hessian + (group * width + lane[:, None]) * width + lane[None, :])
                weighted = tl.dot(misses, block, input_precision="ieee")
            else:
                diagonal = tl.load(hessian + group * width + column, mask=column < width, other=0)
                weighted = misses * diagonal[None, :]
            error += tl.sum(weighted * misses, 1)
        tl.store(errors + place, error * scale * scale)
