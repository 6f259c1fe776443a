"""Rounds a batch of weights with GPTQ, after moving them to make up for their inputs' error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import torch

from quantcal_api.schemes import QuantizationScheme
from quantcal_worker.common.packing import spans
from quantcal_worker.quantization.algorithms.gptq import error_weights_of, take_turns
from quantcal_worker.quantization.plan import ScaleObserver
from quantcal_worker.quantization.scale_search import diagonal_blocks, search_scales
from quantcal_worker.quantization.scaling import TORCH_DTYPES, Rounded, WeightScales, expand

_CORRECTION: Final = 0.5
"""The share of the least-squares correction that is applied. All of it would fit the noise too."""
_DAMPING: Final = 0.15
"""This share of the median channel's mean square is added. A few outliers would rule the mean."""
_OWN_DAMPINGS: Final = (1e-4, 1e-2, 1.0)
"""These shares of each channel's own mean square are tried, until the Hessian has a factor."""
_PRIOR_TOKENS: Final = 32
"""With about this many tokens, half of what they tell of a channel's size is believed."""
_BLOCK: Final = 128


class Problem(NamedTuple):
    """What is known of one fused module. With x the source's input, y is the one that it gets."""

    weight: torch.Tensor
    hessian: torch.Tensor
    """The sum of y y^T over the tokens."""
    pull: torch.Tensor | None
    """The sum of y m^T, where m is what the output for y misses of the source's for x."""
    tokens: int


@dataclass(frozen=True)
class Solver:
    """Solves fused modules that have the same shape and scheme."""

    scheme: QuantizationScheme
    observer: ScaleObserver
    scale_dtype: torch.dtype
    heights: Sequence[int]
    """The rows of each member."""

    def solve(self, problems: Sequence[Problem]) -> list[list[Rounded]]:
        """Returns the members of each module."""
        hessians = torch.stack([_damped(problem) for problem in problems])
        # The weakest comes first: the Cholesky factor of the reversed order is the one needed.
        rising = hessians.diagonal(dim1=1, dim2=2).argsort(stable=True)
        batch, back = torch.arange(len(problems))[:, None], rising.argsort()
        lower = _factor(hessians[batch, rising].gather(2, rising[:, None].expand_as(hessians)))

        # From here on the tensors are [modules, columns, rows].
        targets = torch.stack([problem.weight.T.float() for problem in problems])
        if pulls := [problem.pull for problem in problems if problem.pull is not None]:
            half = torch.linalg.solve_triangular(
                lower, torch.stack(pulls)[batch, rising], upper=False
            )
            moves = torch.linalg.solve_triangular(lower.mT, half, upper=True)
            targets += _CORRECTION * moves[batch, back].nan_to_num(0, 0, 0)

        chosen = [self._scales(t.T, h) for t, h in zip(targets, hessians, strict=True)]
        spread = torch.stack([self._spread(scales, targets.shape[1]) for scales, _ in chosen])
        order = rising.flip(1)
        stored = self._round(targets[batch, order], spread[batch, order], error_weights_of(lower))
        values = stored[batch, order.argsort()].mT.to(TORCH_DTYPES[self.scheme.weights.dtype])
        return [
            [
                Rounded(member.contiguous(), own, global_scale)
                for member, own in zip(module.split(list(self.heights)), scales, strict=True)
            ]
            for module, (scales, global_scale) in zip(values, chosen, strict=True)
        ]

    def _scales(
        self, weight: torch.Tensor, hessian: torch.Tensor
    ) -> tuple[list[torch.Tensor], float | None]:
        """Returns each member's scales, and the global scale that they share, if any."""
        args, members = self.scheme.weights, weight.contiguous().split(list(self.heights))
        allowed = WeightScales(args, self.scale_dtype, float(weight.abs().max()))
        if self.observer == "minmax":
            return [allowed.minmax(member) for member in members], allowed.global_scale
        known = hessian.diagonal().contiguous()
        if args.dtype.is_float and args.group_size:
            known = diagonal_blocks(hessian[None], args.group_size)
        # Kernels with integer inputs may take a scale to be positive.
        signed = not self.scheme.input_activations
        found = [search_scales(member, allowed, known, signed=signed) for member in members]
        return found, allowed.global_scale

    def _spread(self, scales: Sequence[torch.Tensor], columns: int) -> torch.Tensor:
        """Returns a scale for each weight, as [columns, rows]."""
        members = (
            expand(own, self.scheme.weights, rows, columns).expand(rows, columns)
            for own, rows in zip(scales, self.heights, strict=True)
        )
        return torch.cat([member.T for member in members], dim=1)

    def _round(
        self, targets: torch.Tensor, scales: torch.Tensor, error_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes the columns' turns block by block. Each column of `targets` becomes its error."""
        stored = torch.empty_like(targets)
        for span in spans(targets.shape[1], _BLOCK):
            own, earlier = slice(span.start, span.stop), slice(span.start)
            within = error_weights[:, own, own]
            # Moved by this, the block's columns make up for the errors of all earlier blocks.
            owed = error_weights[:, own, earlier] @ targets[:, earlier]
            moved = targets[:, own] + torch.linalg.solve_triangular(
                within, owed, upper=False, unitriangular=True
            )
            stored[:, own] = take_turns(moved, scales[:, own], within, self.scheme.weights.dtype)
            targets[:, own] -= stored[:, own] * scales[:, own]
        return stored


def _damped(problem: Problem) -> torch.Tensor:
    """The fewer the tokens, the more it leans on the diagonal, and then on all channels alike."""
    hessian, tokens = problem.hessian.nan_to_num(0, 0, 0), max(problem.tokens, 1)
    diagonal = hessian.diagonal()
    typical = diagonal.sort().values[len(diagonal) // 2] or diagonal.mean() or 1.0
    chance = max(0.0, len(diagonal) / tokens - 0.1) / 2
    diagonal += chance * diagonal + (_DAMPING + _PRIOR_TOKENS / tokens) * typical
    return hessian


def _factor(hessians: torch.Tensor) -> torch.Tensor:
    """Returns the Cholesky factors. Where there is none, that of the diagonal stands in."""
    diagonals = hessians.diagonal(dim1=1, dim2=2)
    failed = torch.ones_like(diagonals[:, 0], dtype=torch.bool)
    for share in _OWN_DAMPINGS:
        diagonals[failed] *= 1 + share
        lower: torch.Tensor
        lower, faults = torch.linalg.cholesky_ex(hessians)
        if not (failed := faults != 0).any():
            return lower
    lower[failed] = diagonals[failed].sqrt().diag_embed()
    return lower
