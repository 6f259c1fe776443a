"""Chooses the scales of a batch of modules, whose weights are [modules, columns, rows].

The columns are in the order of their turns, and `order` has the column of each turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from quantcal_api.schemes import QuantizationScheme
from quantcal_worker.quantization.plan import ScaleObserver
from quantcal_worker.quantization.scale_search import diagonal_blocks, search_scales
from quantcal_worker.quantization.scaling import WeightScales, expand


@dataclass(frozen=True)
class ScaleRule:
    scheme: QuantizationScheme
    observer: ScaleObserver
    scale_dtype: torch.dtype
    heights: Sequence[int]
    """The rows of each member."""

    def allowed(self, targets: torch.Tensor) -> list[WeightScales]:
        peaks = torch.linalg.vector_norm(targets, torch.inf, dim=(1, 2)).tolist()
        return [WeightScales(self.scheme.weights, self.scale_dtype, peak) for peak in peaks]

    def choose(
        self, weight: torch.Tensor, allowed: WeightScales, hessian: torch.Tensor
    ) -> torch.Tensor:
        if self.observer == "minmax":
            return allowed.minmax(weight)
        # Kernels with integer inputs may take a scale to be positive.
        return search_scales(weight, allowed, hessian, signed=not self.scheme.input_activations)


class WideScales:
    """A scale for a row, a block or a tensor is chosen before the first turn."""

    def __init__(
        self, rule: ScaleRule, targets: torch.Tensor, diagonals: torch.Tensor, order: torch.Tensor
    ) -> None:
        args, columns = rule.scheme.weights, targets.shape[1]
        self.allowed, self._chosen, spread = rule.allowed(targets), [], []
        for target, allowed, diagonal, turns in zip(
            targets, self.allowed, diagonals, order, strict=True
        ):
            members = target[turns.argsort()].T.contiguous().split(list(rule.heights))
            self._chosen.append([rule.choose(each, allowed, diagonal) for each in members])
            parts = (
                expand(scales, args, rows, columns).expand(rows, columns).T
                for scales, rows in zip(self._chosen[-1], rule.heights, strict=True)
            )
            spread.append(torch.cat(list(parts), dim=1)[turns])
        self._spread = torch.stack(spread)

    def of(self, turns: slice, _moved: torch.Tensor, _root: torch.Tensor) -> torch.Tensor:
        return self._spread[:, turns]

    def chosen(self) -> Sequence[Sequence[torch.Tensor]]:
        return self._chosen


class GroupScales:
    """A group's scale is chosen once earlier columns' errors have moved its weights.

    A scale that was fitted to a few weights any sooner would no longer fit them.
    """

    def __init__(
        self, rule: ScaleRule, targets: torch.Tensor, order: torch.Tensor, size: int
    ) -> None:
        self._rule, self._size, self.allowed = rule, size, rule.allowed(targets)
        self._back = order[:, ::size].argsort()
        self._blocks: list[torch.Tensor] = []
        # Global scales are powers of two, so all modules can be searched under the first one's.
        units = targets.new_tensor([each.global_scale or 1 for each in self.allowed])
        self._factors = (units / units[0])[:, None, None]

    def of(self, _turns: slice, moved: torch.Tensor, root: torch.Tensor) -> torch.Tensor:
        """Returns a block's scales. `root` times its errors is what later columns cannot undo."""
        if self._rule.scheme.weights.dtype.is_float:
            hessian = diagonal_blocks(root.mT @ root, self._size)
        else:
            hessian = root.diagonal(dim1=1, dim2=2).square().flatten()
        side_by_side = (moved / self._factors).flatten(0, 1).T.contiguous()
        scales = self._rule.choose(side_by_side, self.allowed[0], hessian)
        self._blocks.append(scales.T.unflatten(0, (len(moved), -1)) * self._factors)
        return self._blocks[-1].repeat_interleave(self._size, 1)

    def chosen(self) -> Sequence[Sequence[torch.Tensor]]:
        """Returns the scales of each module's members, with the groups in their own order."""
        modules = zip(torch.cat(self._blocks, 1), self._back, strict=True)
        heights = list(self._rule.heights)
        return [scales[back].T.contiguous().split(heights) for scales, back in modules]
