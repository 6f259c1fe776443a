"""The kernels in plain PyTorch: the CPU's path, and the reference for the GPU's."""

import torch

from quantcal_worker.statistics.observation import PATTERNS


def observe_rows(values: torch.Tensor, bounds: torch.Tensor) -> None:
    """`values` is [tokens, width], and `bounds` has one slot."""
    _widen(bounds, *values.aminmax())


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
