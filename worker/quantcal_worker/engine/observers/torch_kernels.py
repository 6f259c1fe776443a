"""Implements the observers' kernels in PyTorch, for the CPU and as the reference for Triton's."""

import torch

from quantcal_worker.statistics.observation import PATTERNS


def observe_rows(values: torch.Tensor, bounds: torch.Tensor) -> None:
    """`values` is [tokens, width], and `bounds` has one slot."""
    _widen(bounds, *values.aminmax())


def observe_channels(values: torch.Tensor, bounds: torch.Tensor, amax: torch.Tensor) -> None:
    """Does what `observe_rows` does, and raises each channel's `amax` too."""
    observe_rows(row_extremes(values, amax), bounds)


def row_extremes(values: torch.Tensor, amax: torch.Tensor | None = None) -> torch.Tensor:
    """Returns short rows with the same extremes as those of `values`, and raises any `amax`."""
    if amax is not None:
        largest = values.abs().amax(0).float()
        amax.copy_(amax.maximum(torch.where(largest.isnan(), torch.inf, largest)))
    extremes = torch.tensor([[torch.inf, -torch.inf]], device=values.device).repeat(len(values), 1)
    _widen(extremes, *values.aminmax(dim=1))
    return extremes


def observe_routed(
    values: torch.Tensor, ids: torch.Tensor, bounds: torch.Tensor, counts: torch.Tensor
) -> None:
    """`ids` is [tokens, experts for each], where -1 is padding. A slot is an expert."""
    rows, choices = (ids >= 0).nonzero(as_tuple=True)
    experts, extremes = ids[rows, choices].long(), row_extremes(values)[rows]
    bounds[:, 0].scatter_reduce_(0, experts, extremes[:, 0], "amin")
    bounds[:, 1].scatter_reduce_(0, experts, extremes[:, 1], "amax")
    counts += experts.bincount(minlength=len(counts))


def add_squares(values: torch.Tensor, ids: torch.Tensor, squares: torch.Tensor) -> None:
    """Adds each row's squares to those of its expert. `ids` is [rows, 1], where -1 is padding."""
    real = ids[:, 0] >= 0
    squares.index_add_(0, ids[real, 0], values[real].float().square())


def observe_heads(
    values: torch.Tensor, bounds: torch.Tensor, histogram: torch.Tensor | None
) -> None:
    """`values` is [tokens, heads, width], and `histogram` is [heads, PATTERNS]."""
    _widen(bounds, values.amin((0, 2)), values.amax((0, 2)))
    if histogram is not None:
        narrow = values.bfloat16() if values.dtype == torch.float32 else values
        patterns = narrow.view(torch.int16).int() & (PATTERNS - 1)
        for head, counts in enumerate(histogram):
            counts += patterns[:, head].flatten().bincount(minlength=PATTERNS)


def _widen(bounds: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> None:
    bounds[:, 0] = bounds[:, 0].fmin(low.float())
    bounds[:, 1] = bounds[:, 1].maximum(torch.where(high.isnan(), torch.inf, high.float()))
