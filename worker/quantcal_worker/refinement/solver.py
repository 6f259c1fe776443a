"""Rounds a batch of weights with GPTQ, after moving them to make up for their inputs' error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final, NamedTuple

import torch

from quantcal_api.outcome import Cause
from quantcal_api.schemes import QuantizationArgs
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.packing import spans
from quantcal_worker.quantization.algorithms.gptq import error_weights_of, take_turns
from quantcal_worker.quantization.scaling import TORCH_DTYPES, Rounded
from quantcal_worker.refinement.scale_choice import GroupScales, ScaleRule, WideScales

HESSIAN_VALUES: Final = {"cuda": 2**28, "cpu": 2**23}
"""Experts are solved in batches whose Hessians hold so many values."""
_CORRECTION: Final = 0.5
"""The share of the least-squares correction that is applied. All of it would fit the noise too."""
_DAMPING: Final = 0.15
"""This share of the median channel's mean square is added. A few outliers would rule the mean."""
_OWN_DAMPINGS: Final = (1e-4, 1e-2, 1.0)
"""These shares of each channel's own mean square are tried, until the Hessian has a factor."""
_PRIOR_TOKENS: Final = 32
"""With about this many tokens, half of what they tell of a channel's size is believed."""
_BLOCK: Final = 128
_BLOCK_OF_SMALL_GROUPS: Final = 64
"""The scales of a block's groups are chosen together, so the later ones are chosen too soon."""


class Problem(NamedTuple):
    """What is known of one fused module. With x the source's input, y is the one that it gets."""

    weight: torch.Tensor
    hessian: torch.Tensor
    """The sum of y y^T over the tokens."""
    pull: torch.Tensor
    """The sum of y m^T, where m is what the output for y misses of the source's for x."""
    tokens: int


def solve(rule: ScaleRule, problems: Sequence[Problem]) -> list[list[Rounded]]:
    """Solves fused modules that have the same shape and scheme. Returns the members of each.

    The Hessians are used up.
    """
    args, hessians = rule.scheme.weights, torch.stack([_damped(each) for each in problems])
    diagonals = hessians.diagonal(dim1=1, dim2=2).clone()
    # The weakest comes first: the Cholesky factor of the reversed order is the one needed.
    rising = _rising(diagonals, args.group_size or 1)
    batch, order = torch.arange(len(problems), device=rising.device)[:, None], rising.flip(1)
    hessians = hessians[batch, rising].gather(2, rising[:, None].expand_as(hessians))
    lower = _factor(hessians)
    del hessians

    with fast_matmuls(lower.device):
        # From here on the tensors are [modules, columns, rows].
        targets = _moves(lower, torch.stack([each.pull for each in problems])[batch, rising])
        targets = targets.flip(1).mul_(_CORRECTION)
        targets += torch.stack([each.weight.T for each in problems])[batch, order]
        scales = (
            GroupScales(rule, targets, order, args.group_size)
            if args.group_size
            else WideScales(rule, targets, diagonals, order)
        )
        stored = _round(targets, scales, lower, args)
    if not stored.isfinite().all():
        raise StageError(Cause.NOT_FINITE, "refining gave NaN: set quantization.refine to disabled")
    values = stored[batch, order.argsort()].mT.to(TORCH_DTYPES[args.dtype])
    return [
        [
            Rounded(member.contiguous(), own, allowed.global_scale)
            for member, own in zip(module.split(list(rule.heights)), chosen, strict=True)
        ]
        for module, chosen, allowed in zip(values, scales.chosen(), scales.allowed, strict=True)
    ]


@contextmanager
def fast_matmuls(device: torch.device) -> Iterator[None]:
    """Lets a GPU multiply in TF32, whose error is far below that of any scheme."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _rising(diagonals: torch.Tensor, group_size: int) -> torch.Tensor:
    """Sorts the groups by their strength, and then the columns within each."""
    groups: torch.Tensor = diagonals.unflatten(1, (-1, group_size))
    outer = groups.mean(2, keepdim=True).argsort(dim=1, stable=True)
    return (outer * group_size + groups.take_along_dim(outer, 1).argsort(stable=True)).flatten(1)


def _moves(lower: torch.Tensor, pulls: torch.Tensor) -> torch.Tensor:
    """Returns the change of the weights that leaves the least of the misses."""
    half = torch.linalg.solve_triangular(lower, pulls, upper=False)
    moves: torch.Tensor = torch.linalg.solve_triangular(lower.mT, half, upper=True)
    return moves.nan_to_num_(0, 0, 0)


def _round(
    targets: torch.Tensor,
    scales: GroupScales | WideScales,
    lower: torch.Tensor,
    args: QuantizationArgs,
) -> torch.Tensor:
    """Takes the columns' turns block by block. Each column of `targets` becomes its error."""
    error_weights, roots = error_weights_of(lower), lower.diagonal(dim1=1, dim2=2).flip(1)
    width = max(args.group_size, _BLOCK_OF_SMALL_GROUPS) if args.group_size else _BLOCK
    stored = torch.empty_like(targets)
    for span in spans(targets.shape[1], width):
        own, earlier = slice(span.start, span.stop), slice(span.start)
        within = error_weights[:, own, own]
        # Moved by this, the block's columns make up for the errors of all earlier blocks.
        owed = error_weights[:, own, earlier] @ targets[:, earlier]
        moved = targets[:, own] + torch.linalg.solve_triangular(
            within, owed, upper=False, unitriangular=True
        )
        steps = scales.of(own, moved, roots[:, own, None] * within)
        stored[:, own] = take_turns(moved, steps, within, args.dtype)
        targets[:, own].addcmul_(stored[:, own], steps, value=-1)
    return stored


def _damped(problem: Problem) -> torch.Tensor:
    """The fewer the tokens, the more it leans on the diagonal, and then on all channels alike."""
    hessian, tokens = problem.hessian.nan_to_num_(0, 0, 0), max(problem.tokens, 1)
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
