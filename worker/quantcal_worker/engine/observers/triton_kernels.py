"""Implements the observers' kernels in Triton, with one launch and one read for each tensor."""

from typing import Any

import torch
import triton
import triton.language as tl

from quantcal_worker.engine.observers import triton_histogram

# These sizes were tuned on an H100 and an H200. A program of one warp reduces without barriers.
_TILE_VALUES = 2048
_TALLEST_TILE = 128
_HEAD_TILE_VALUES = 4096
_IDS_AT_ONCE = 2048
_HEAD_ROWS = 256

_CHANNEL_ROWS, _CHANNEL_TILE = 64, (4, 256)
_SQUARES_TILE = (64, 128)


def observe_rows(values: torch.Tensor, bounds: torch.Tensor) -> None:
    _launch_on_rows(_rows_kernel, values, bounds)


def observe_channels(values: torch.Tensor, bounds: torch.Tensor, amax: torch.Tensor) -> None:
    _launch_on_channels(values, amax, bounds, None)


def row_extremes(values: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
    """With `amax`, each row has a pair of extremes for each tile of its columns."""
    pairs = 1 if amax is None else triton.cdiv(values.shape[1], _CHANNEL_TILE[1])
    extremes = values.new_empty(len(values), 2 * pairs, dtype=torch.float32)
    if amax is None:
        _launch_on_rows(_extremes_kernel, values, extremes)
    else:
        _launch_on_channels(values, amax, None, extremes)
    return extremes


def observe_routed(
    values: torch.Tensor, ids: torch.Tensor, bounds: torch.Tensor, counts: torch.Tensor
) -> None:
    choices = ids.shape[1]
    lanes = triton.next_power_of_2(choices)
    # There are always enough programs to count every id, and a spare bin for the padding.
    counted = max(_IDS_AT_ONCE, _TALLEST_TILE * lanes)
    bins = max(32, triton.next_power_of_2(len(counts) + 1))
    arguments = (ids.contiguous(), bounds, counts, choices, lanes, counted, bins)
    _launch_on_rows(_routed_kernel, values, *arguments)


def add_squares(values: torch.Tensor, ids: torch.Tensor, squares: torch.Tensor) -> None:
    """Each program sums some columns of one expert's rows, in an order that never varies."""
    values = _with_adjacent_columns(values)
    experts, width = squares.shape
    chosen, order = ids.flatten().short().sort(stable=True)
    edges = torch.searchsorted(chosen, torch.arange(experts + 1, device=ids.device))
    grid = (triton.cdiv(width, _SQUARES_TILE[1]), experts)
    _squares_kernel[grid](values, order, edges, squares, values.stride(0), width, *_SQUARES_TILE)


def observe_heads(
    values: torch.Tensor, bounds: torch.Tensor, histogram: torch.Tensor | None
) -> None:
    values = _with_adjacent_columns(values)
    tokens, heads, width = values.shape
    columns = triton.next_power_of_2(width)
    _heads_kernel[(heads, triton.cdiv(tokens, _HEAD_ROWS))](
        values,
        bounds,
        histogram,
        tokens,
        values.stride(0),
        values.stride(1),
        width,
        _HEAD_ROWS,
        min(_HEAD_ROWS, _HEAD_TILE_VALUES // columns),
        columns,
        values.is_cuda,
        num_warps=8,
    )


def _with_adjacent_columns(values: torch.Tensor) -> torch.Tensor:
    return values if values.stride(-1) == 1 else values.contiguous()


def _launch_on_rows(kernel: Any, values: torch.Tensor, *arguments: Any) -> None:
    """Each program takes a few whole rows, a tile of columns at a time."""
    values = _with_adjacent_columns(values)
    tokens, width = values.shape
    # The widest tile that divides the width, unless that would be too narrow to read well.
    columns = min(max(width & -width, 128), triton.next_power_of_2(width), _TILE_VALUES)
    rows = min(_TILE_VALUES // columns, _TALLEST_TILE)
    grid = (triton.cdiv(tokens, rows),)
    sizes = (tokens, values.stride(0), width, rows, columns)
    kernel[grid](values, *sizes, *arguments, num_warps=1 if columns > 128 else 4)


def _launch_on_channels(values: torch.Tensor, *results: torch.Tensor | None) -> None:
    """Each program takes one tile of columns, a few rows at a time."""
    values = _with_adjacent_columns(values)
    tokens, width = values.shape
    grid = (triton.cdiv(width, _CHANNEL_TILE[1]), triton.cdiv(tokens, _CHANNEL_ROWS))
    sizes = (tokens, values.stride(0), width, _CHANNEL_ROWS, *_CHANNEL_TILE)
    _channels_kernel[grid](values, *results, *sizes, num_warps=1)


@triton.jit
def _widened(low: tl.tensor, high: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Widens the bounds. It runs for each value, so it must cost less than reading the value."""
    tile = tile.to(tl.float32)
    return tl.minimum(low, tile), tl.maximum(high, tile, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _reducible(low: tl.tensor, high: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Empties the lanes that are not real, and turns NaN, which a reduction drops, into +inf."""
    low = tl.where(real & (low == low), low, float("inf"))
    return low, tl.where(real, tl.where(high == high, high, float("inf")), -float("inf"))


@triton.jit
def _publish(bounds: tl.tensor, low: tl.tensor, high: tl.tensor, valid: tl.tensor) -> None:
    """Stores the bounds that moved. Few do, and a stale read only costs a needless atomic."""
    tl.atomic_min(bounds, low, mask=valid & (low < tl.load(bounds, mask=valid)), sem="relaxed")
    tl.atomic_max(
        bounds + 1, high, mask=valid & (high > tl.load(bounds + 1, mask=valid)), sem="relaxed"
    )


@triton.jit
def _read_rows(
    values: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows, with the least and the greatest value of each."""
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    real = rows < tokens
    low = tl.full((tile_rows, tile_columns), float("inf"), tl.float32)
    high = -low
    lanes = tl.arange(0, tile_columns)[None, :]
    starts = values + rows[:, None].to(tl.int64) * stride + lanes
    whole: tl.constexpr = width // tile_columns * tile_columns
    for first in tl.range(0, whole, tile_columns, loop_unroll_factor=2):
        low, high = _widened(low, high, tl.load(starts + first, mask=real[:, None]))
    if whole < width:
        used = real[:, None] & (lanes < width - whole)
        lower, higher = _widened(low, high, tl.load(starts + whole, mask=used))
        low, high = tl.where(used, lower, low), tl.where(used, higher, high)
    low, high = _reducible(low, high, real[:, None])
    return rows, tl.min(low, 1), tl.max(high, 1)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bounds"])
def _rows_kernel(
    values: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    bounds: tl.tensor,
) -> None:
    _, low, high = _read_rows(values, tokens, stride, width, tile_rows, tile_columns)
    _publish(bounds, tl.min(low), tl.max(high), tokens > 0)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bounds"])
def _channels_kernel(
    values: tl.tensor,
    amax: tl.tensor,
    bounds: tl.tensor,
    extremes: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    program_rows: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)
    # Where the tiles divide the width, the compiler drops every use of this mask.
    real = (columns < width) | (width % tile_columns == 0)
    low = tl.full((tile_rows, tile_columns), float("inf"), tl.float32)
    high = -low
    for offset in tl.range(0, program_rows, tile_rows, loop_unroll_factor=4):
        rows = tl.program_id(1) * program_rows + offset + tl.arange(0, tile_rows)
        # Past the end the last row is read again, which cannot move a bound.
        starts = values + tl.minimum(rows, tokens - 1)[:, None].to(tl.int64) * stride
        tile = tl.load(starts + columns[None, :], mask=real[None, :]).to(tl.float32)
        low, high = _widened(low, high, tile)
        if extremes is not None:
            lower, higher = _reducible(tile, tile, real[None, :])
            pairs = extremes + 2 * (rows * tl.num_programs(0) + tl.program_id(0))
            tl.store(pairs, tl.min(lower, 1), mask=rows < tokens)
            tl.store(pairs + 1, tl.max(higher, 1), mask=rows < tokens)

    low, high = _reducible(low, high, real[None, :])
    least, greatest = tl.min(low, 0), tl.max(high, 0)
    peak = tl.maximum(-least, greatest)
    moved = real & (peak > tl.load(amax + columns, mask=real))
    tl.atomic_max(amax + columns, peak, mask=moved, sem="relaxed")
    if bounds is not None:
        _publish(bounds, tl.min(least), tl.max(greatest), tokens > 0)


@triton.jit(do_not_specialize=["tokens"])
def _extremes_kernel(
    values: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    extremes: tl.tensor,
) -> None:
    rows, low, high = _read_rows(values, tokens, stride, width, tile_rows, tile_columns)
    tl.store(extremes + 2 * rows, low, mask=rows < tokens)
    tl.store(extremes + 2 * rows + 1, high, mask=rows < tokens)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bounds", "counts"])
def _routed_kernel(
    values: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    ids: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    choices: tl.constexpr,
    lanes: tl.constexpr,
    counted: tl.constexpr,
    bins: tl.constexpr,
) -> None:
    rows, low, high = _read_rows(values, tokens, stride, width, tile_rows, tile_columns)
    choice = tl.arange(0, lanes)[None, :]
    listed = (rows[:, None] < tokens) & (choice < choices)
    experts = tl.load(ids + rows[:, None] * choices + choice, mask=listed).to(tl.int32)
    _publish(bounds + 2 * experts, low[:, None], high[:, None], listed & (experts >= 0))

    # The first few programs count for all. An atomic for each id would take longer than the read.
    if tl.program_id(0) < tl.cdiv(tokens * choices, counted):
        places = tl.program_id(0) * counted + tl.arange(0, counted)
        chosen = tl.load(ids + places, mask=places < tokens * choices, other=-1).to(tl.int32)
        tally = tl.histogram(tl.where(chosen >= 0, chosen, bins - 1), bins)
        slots = tl.arange(0, bins)
        tl.atomic_add(counts + slots, tally, mask=(tally > 0) & (slots < bins - 1), sem="relaxed")


@triton.jit
def _squares_kernel(
    values: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    squares: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    columns = tl.program_id(0) * tile_columns + tl.arange(0, tile_columns)
    first, end = tl.load(edges + expert), tl.load(edges + expert + 1)
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    while first < end:
        places = first + tl.arange(0, tile_rows)[:, None]
        rows = tl.load(order + places, mask=places < end)
        used = (places < end) & (columns[None, :] < width)
        tile = tl.load(values + rows * stride + columns[None, :], mask=used, other=0).to(tl.float32)
        sums += tile * tile
        first += tile_rows
    squares += expert * width + columns
    tl.store(squares, tl.load(squares, columns < width) + tl.sum(sums, 0), mask=columns < width)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["bounds"])
def _heads_kernel(
    values: tl.tensor,
    bounds: tl.tensor,
    histogram: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    width: tl.constexpr,
    program_rows: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    on_gpu: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    first_row = tl.program_id(1) * program_rows
    columns = tl.arange(0, tile_columns)[None, :]
    values += head.to(tl.int64) * head_stride + columns
    if histogram is not None:
        histogram += head * triton_histogram.BINS
        leader = tl.load(values + first_row.to(tl.int64) * token_stride, columns < width, other=0)
        window = triton_histogram.open_window(leader, on_gpu)

    low = tl.full((tile_rows, tile_columns), float("inf"), tl.float32)
    high = -low
    for offset in range(0, program_rows, tile_rows):
        rows = first_row + offset + tl.arange(0, tile_rows)[:, None]
        # Past the end the last row is read again, which cannot move a bound.
        starts = values + tl.minimum(rows, tokens - 1).to(tl.int64) * token_stride
        tile = tl.load(starts, mask=columns < width)
        low, high = _widened(low, high, tile)
        if histogram is not None:
            valid = (rows < tokens) & (columns < width)
            triton_histogram.count(histogram, window, tile, valid, on_gpu)

    low, high = _reducible(low, high, columns < width)
    _publish(bounds + 2 * head, tl.min(low), tl.max(high), tokens > 0)
    if histogram is not None:
        triton_histogram.close_window(histogram, window, on_gpu)
