"""GPTQ's error feedback, inside each block of input channels.

The channels of a block are rounded in turn, the strongest first. Each makes up for the errors so
far, to the extent that its input predicts theirs. All blocks and all rows go at once.
"""

from dataclasses import dataclass
from typing import ClassVar, Final

import torch

from quantcal_api.schemes import QuantDType
from quantcal_worker.quantization.algorithms.base import WeightAlgorithm
from quantcal_worker.quantization.algorithms.rtn import RoundToNearest
from quantcal_worker.quantization.channel_stats import InputStats
from quantcal_worker.quantization.scaling import nearest

_DAMPING: Final = 0.01
"""This share of the median channel's mean square is added. A few outliers would rule the mean."""
_OWN_DAMPING: Final = 0.002
"""This share of each channel's own is added, to outweigh the rounding of the stored products."""
ENOUGH_TOKENS: Final = 2**14
"""On fewer tokens, chance correlations would be taken for real ones, so the damping grows."""


@dataclass(frozen=True)
class BlockGptq:
    VERSION: ClassVar[int] = 1

    order: torch.Tensor
    """[blocks, width]: the columns, in the order in which they are rounded."""
    error_weights: torch.Tensor
    """[blocks, width, width]: how much of turn i's error is added at turn j, at [j, i]."""

    @classmethod
    def fit(cls, stats: InputStats | None, device: torch.device) -> WeightAlgorithm:
        if stats is None or (hessian := stats.hessian_blocks) is None:
            return RoundToNearest()
        count, width, _ = hessian.shape
        mean_square = hessian.diagonal(dim1=1, dim2=2).double()
        # The weakest comes first: the Cholesky factor of the reversed order is the one needed.
        rising = mean_square.argsort(stable=True)
        blocks = torch.arange(count)[:, None, None]
        ordered = hessian.double()[blocks, rising[..., None], rising[:, None]]
        diagonal = ordered.diagonal(dim1=1, dim2=2)
        extra_damping = max(0.0, ENOUGH_TOKENS / stats.tokens - 1) / 10
        typical = mean_square.median() or mean_square.mean() or 1.0
        diagonal += (_OWN_DAMPING + extra_damping) * diagonal + _DAMPING * typical
        lower, failed = torch.linalg.cholesky_ex(ordered)
        error_weights = error_weights_of(lower)
        error_weights[failed != 0] = 0
        order = rising.flip(1) + width * torch.arange(count)[:, None]
        return cls(order.to(device), error_weights.float().contiguous().to(device))

    def round(self, weight: torch.Tensor, scales: torch.Tensor, dtype: QuantDType) -> torch.Tensor:
        work = weight.T[self.order]
        scales = scales.T[None] if scales.shape[1] == 1 else scales.T[self.order]
        stored = take_turns(work, scales, self.error_weights, dtype)
        return stored.flatten(0, 1)[self.order.flatten().argsort()].T


def error_weights_of(lower: torch.Tensor) -> torch.Tensor:
    """Takes the Cholesky factors of Hessians whose channels are in the reverse of their turns."""
    return (lower / lower.diagonal(dim1=1, dim2=2)[:, None]).flip(1, 2).mT


def take_turns(
    work: torch.Tensor, scales: torch.Tensor, error_weights: torch.Tensor, dtype: QuantDType
) -> torch.Tensor:
    """Rounds `work`, which is [blocks, width, rows] and is used up. `scales` broadcasts to it."""
    if work.is_cuda:
        from quantcal_worker.quantization import triton_rounding

        return triton_rounding.take_turns(work, scales, error_weights, dtype)
    stored, scales = torch.empty_like(work), scales.expand_as(work)
    # Each turn replaces one column's weights with their errors.
    for turn in range(work.shape[1]):
        here = slice(turn, turn + 1)
        target = torch.baddbmm(work[:, here], error_weights[:, here, :turn], work[:, :turn])
        stored[:, here] = rounded = nearest(target.div_(scales[:, here]), dtype)
        work[:, here].addcmul_(rounded, scales[:, here], value=-1)
    return stored
