"""Says how much each token's error counts."""

import math
from typing import Final

import torch

from quantcal_worker.refinement.hidden_states import Batch

_SINK_SIZE: Final = 4
_SINK_IMPORTANCE: Final = 2
"""Both are multiples of the median token's."""


def importance_of(batch: Batch, output: torch.Tensor) -> torch.Tensor:
    """The next norm divides a token's error by the size of the layer's output.

    An attention sink is far larger than other tokens, but they all attend to it, so it counts more.
    """
    sizes = _sizes(output.flatten(0, -2))
    typical = sizes[batch.is_real].median()
    sizes = torch.where(sizes > _SINK_SIZE * typical, typical / _SINK_IMPORTANCE, sizes)
    return torch.where(batch.is_real & (sizes > 0), 1 / sizes, 0)


def drift_of(exact: torch.Tensor, drifted: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """A sink's drift is as large as the sink, and would outweigh all other tokens' errors."""
    excess = _sizes(exact) * importance
    return (exact - drifted).div_(excess.clamp(min=1)[:, None])


def _sizes(rows: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    return norms / math.sqrt(rows.shape[1])
