"""Gives each quantized module the statistics of its input channels, as tensors."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

import torch

from quantcal_api.schemes import QuantizationArgs
from quantcal_worker.model.names import expert_number, site_of
from quantcal_worker.quantization.scale_search import diagonal_blocks
from quantcal_worker.statistics.channel_file import ChannelFile

_PRIOR_TOKENS: Final = 32
"""An expert that saw about this many tokens leans half on them, and half on its layer's mean."""
_AMAX_TO_RMS: Final = 8


@dataclass(frozen=True)
class InputStats:
    name: str
    """Modules that read the same input share this name."""
    mean_square: torch.Tensor
    amax: torch.Tensor
    """It is measured on every token, except in an expert's down_proj, where it is estimated."""
    tokens: int
    hessian_blocks: torch.Tensor | None = None
    """The diagonal blocks of the mean of x x^T."""

    def hessian_for_scales(self, weights: QuantizationArgs) -> torch.Tensor:
        """Returns a block for each group of FP4 weights if it can, and otherwise the diagonal."""
        blocks, group = self.hessian_blocks, weights.group_size
        if blocks is None or not (weights.dtype.is_float and group) or blocks.shape[1] % group:
            return self.mean_square
        return diagonal_blocks(blocks, group)

    def smoothed(self, scales: torch.Tensor) -> "InputStats":
        """Returns the statistics of the input once it is divided by these scales."""
        blocks = self.hessian_blocks
        if blocks is not None:
            by_block = scales.view(len(blocks), -1)
            blocks = blocks / (by_block[:, :, None] * by_block[:, None])
        mean_square, amax = self.mean_square / scales.square(), self.amax / scales
        return InputStats(self.name, mean_square, amax, self.tokens, blocks)


class LayerStats:
    """Reads the statistics of one layer. A site is read once, though many experts share it."""

    def __init__(self, file: ChannelFile) -> None:
        self._file, self._read = file, lru_cache(file.read)

    def of(self, module: str) -> InputStats | None:
        if (site := site_of(module)) not in self._file:
            return None
        stored = self._read(site)
        if stored.amax is not None:
            blocks = (
                None if stored.hessian_blocks is None else torch.from_numpy(stored.hessian_blocks)
            )
            mean_square, amax = torch.tensor(stored.mean_square[0]), torch.tensor(stored.amax)
            return InputStats(site, mean_square, amax, int(stored.tokens[0]), blocks)
        expert = expert_number(module)
        typical = float(stored.tokens @ stored.mean_square[:, ::8].mean(1) / stored.tokens.sum())
        tokens = int(stored.tokens[expert])
        mean_square = torch.tensor(stored.mean_square[expert]) * tokens + typical * _PRIOR_TOKENS
        mean_square /= tokens + _PRIOR_TOKENS
        return InputStats(module, mean_square, _AMAX_TO_RMS * mean_square.sqrt(), tokens)
