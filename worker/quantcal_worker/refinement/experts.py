"""Runs a layer's routed experts one by one, and gathers what each is solved from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Final

import torch

from quantcal_worker.refinement.solver import Problem
from quantcal_worker.refinement.sums import Sums, product, weigh

Weight = Callable[[], torch.Tensor]
"""Returns a fused module's weight. A quantized one is expanded only while it is used."""

_POOLED_AT_ONCE: Final = 2**14


class Experts(torch.nn.Module):
    """Stands in for transformers' experts, whose weights would all have to be in one stack.

    Unlike other modules' inputs, theirs are never rounded here. That measures no better.
    """

    def __init__(
        self,
        activate: Callable[[torch.Tensor], torch.Tensor],
        first: Sequence[Weight],
        second: Sequence[Weight],
    ) -> None:
        super().__init__()
        self.activate, self.first, self.second = activate, list(first), list(second)
        self.known_output: torch.Tensor | None = None

    def forward(self, x: torch.Tensor, ids: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        if self.known_output is not None:
            return self.known_output.clone()  # The layer may add to it in place.
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert, places in enumerate(_places(ids, len(self.first))):
            if len(places):
                rows = places // ids.shape[1]
                results = self.inner(expert, x[rows]) @ self.second[expert]().T
                output.index_add_(0, rows, results.float() * gates.flatten()[places, None])
        return output.to(x.dtype)

    def inner(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        """Returns the input of an expert's second matmul."""
        return self.activate(x @ self.first[expert]().T)


@dataclass(frozen=True)
class RoutedTokens:
    """All tokens as they reach the experts. They go where the quantized model sends them."""

    source: Experts
    quantized: Experts
    exact: torch.Tensor
    given: torch.Tensor
    ids: torch.Tensor
    importance: torch.Tensor
    """For each of a token's experts, the token's importance times the router's weight."""

    def first_problem(self, expert: int) -> Problem:
        """An expert may have fewer tokens than channels, so it also learns from its layer's."""
        exact, given, importance = self._of(expert)
        problem = _problem(self.source.first[expert](), exact, given, importance)
        hessian = problem.hessian.add_(self._pooled, alpha=len(self._pooled))
        return problem._replace(hessian=hessian, tokens=self._tokens)

    def second_problem(self, expert: int) -> Problem:
        """The expert's first matmul must be quantized by now."""
        exact, given, importance = self._of(expert)
        inner = self.source.inner(expert, exact), self.quantized.inner(expert, given)
        return _problem(self.source.second[expert](), *inner, importance)

    def _of(self, expert: int) -> Iterator[torch.Tensor]:
        places = self._places[expert]
        yield from (each[places // self.ids.shape[1]] for each in (self.exact, self.given))
        yield self.importance.flatten()[places]

    @cached_property
    def _places(self) -> Sequence[torch.Tensor]:
        return _places(self.ids, len(self.source.first))

    @cached_property
    def _tokens(self) -> int:
        return int(self.importance.any(1).sum())

    @cached_property
    def _pooled(self) -> torch.Tensor:
        """What one token adds to an expert's Hessian, on average over all experts."""
        typical = self.importance.square().mean(1).sqrt()
        total = torch.zeros((), device=self.given.device)
        parts = (each.split(_POOLED_AT_ONCE) for each in (self.given, typical))
        for rows, factors in zip(*parts, strict=True):
            weighted = weigh(rows, factors)
            total = total + product(weighted, weighted)
        return total / max(self._tokens, 1)


def _problem(
    weight: torch.Tensor, exact: torch.Tensor, given: torch.Tensor, importance: torch.Tensor
) -> Problem:
    sums = Sums(weight, by_output=True)
    sums.add(given, (exact - given) @ weight.T, importance)
    return sums.problem


def _places(ids: torch.Tensor, experts: int) -> Sequence[torch.Tensor]:
    """Returns, for each expert, where it stands in the flattened ids."""
    chosen = ids.flatten()
    places: Sequence[torch.Tensor] = chosen.argsort(stable=True).split(
        chosen.bincount(minlength=experts).tolist()
    )
    return places
