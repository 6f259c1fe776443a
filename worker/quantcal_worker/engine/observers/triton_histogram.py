"""Counts bit patterns inside a Triton kernel, mostly in shared memory.

An atomic add in global memory for each value would cost a tenth of the forward pass. All 65,536
bins do not fit in shared memory, but a head's values crowd into the few binades under its
largest. So a program keeps a window of magnitudes, with both signs, in shared memory, and adds
it to the histogram once. A value outside the window goes there directly: the window decides
the speed, never the result.

Triton has no atomics on shared memory, hence the lines of PTX. Its interpreter cannot run those,
and there every value goes the direct way.
"""

import triton
import triton.language as tl

from quantcal_worker.statistics.observation import PATTERNS

BINS = tl.constexpr(PATTERNS)
_SIGN = tl.constexpr(0x8000)
_MAGNITUDES = tl.constexpr(4096)
"""The window's width, which is 32 binades of bfloat16, or 4 of float16."""
_HEADROOM = tl.constexpr(512)
"""How far the window reaches above the largest magnitude in the program's first row."""
_CHUNK = tl.constexpr(1024)
"""A chunk has at least one bin for each thread, or several threads would run the same PTX."""

_ALLOCATE = tl.constexpr(
    f"{{ .shared .align 16 .b32 window[{2 * _MAGNITUDES.value}]; mov.u32 $0, window; }}"
)
_CLEAR = tl.constexpr("st.shared.u32 [$1], 0; mov.u32 $0, 0;")
# The global add is here too, because Triton's own would first move the tile to another layout.
_ADD = tl.constexpr(
    "{ .reg .pred inside, outside; setp.eq.u32 inside, $3, 1; setp.eq.u32 outside, $3, 2; "
    "@inside red.shared.add.u32 [$1], 1; @outside red.global.add.u32 [$2], 1; mov.u32 $0, 0; }"
)
_LOAD = tl.constexpr("ld.shared.u32 $0, [$1];")


@triton.jit
def open_window(leader: tl.tensor, on_gpu: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the window's address and its lowest magnitude."""
    top = tl.max(_patterns(leader) % _SIGN) + _HEADROOM
    floor = tl.minimum(tl.maximum(top, _MAGNITUDES), _SIGN) - _MAGNITUDES
    address = floor
    if on_gpu:
        address = tl.inline_asm_elementwise(_ALLOCATE, "=r,r", [floor], tl.int32, False, 1)
        for first in tl.static_range(0, 2 * _MAGNITUDES, _CHUNK):
            cells = address + 4 * (first + tl.arange(0, _CHUNK))
            tl.inline_asm_elementwise(_CLEAR, "=r,r", [cells], tl.int32, False, 1)
        tl.debug_barrier()
    return address, floor


@triton.jit
def count(
    histogram: tl.tensor, window: tl.tuple, tile: tl.tensor, valid: tl.tensor, on_gpu: tl.constexpr
) -> None:
    patterns = _patterns(tile)
    if on_gpu:
        address, floor = window
        step = patterns % _SIGN - floor
        cells = address + 4 * (patterns // _SIGN * _MAGNITUDES + step)
        bins = (histogram + patterns).to(tl.int64)
        route = tl.where(valid, tl.where((step >= 0) & (step < _MAGNITUDES), 1, 2), 0)
        tl.inline_asm_elementwise(_ADD, "=r,r,l,r", [cells, bins, route], tl.int32, False, 1)
    else:
        tl.atomic_add(histogram + patterns, 1, mask=valid)


@triton.jit
def close_window(histogram: tl.tensor, window: tl.tuple, on_gpu: tl.constexpr) -> None:
    if on_gpu:
        address, floor = window
        tl.debug_barrier()
        for first in tl.static_range(0, 2 * _MAGNITUDES, _CHUNK):
            cell = first + tl.arange(0, _CHUNK)
            counts = tl.inline_asm_elementwise(
                _LOAD, "=r,r", [address + 4 * cell], tl.int32, False, 1
            )
            patterns = cell // _MAGNITUDES * _SIGN + floor + cell % _MAGNITUDES
            tl.atomic_add(histogram + patterns, counts, mask=counts > 0, sem="relaxed")


@triton.jit
def _patterns(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:
        # This rounds to bfloat16 with ties to even, by hand because the interpreter's cast differs.
        bits = values.to(tl.int32, bitcast=True)
        patterns = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        patterns = values.to(tl.int16, bitcast=True).to(tl.int32)
    return patterns & (BINS - 1)
