"""Holds the rows' hidden states between two layers, with what each layer is called with."""

from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """A layer's arguments other than the hidden states, such as its mask and its positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Inputs = dict[torch.nn.Module, tuple[Any, ...]]
"""The arguments of each watched module that ran, in the order in which they ran."""


class _SeenEnoughError(Exception):
    """Ends a forward pass."""


@dataclass
class Batch:
    hidden: torch.Tensor
    is_real: torch.Tensor
    """For each token, whether it is a row's own. Short rows are padded at their ends."""
    calls: Sequence[Call]

    def output(self, layer: torch.nn.Module, number: int) -> torch.Tensor:
        args, kwargs = self.calls[number]
        # A layer may add to its input in place.
        output = layer(self.hidden.clone(), *args, **kwargs)
        hidden: torch.Tensor = output[0] if isinstance(output, tuple) else output
        return hidden

    def inputs(
        self,
        layer: torch.nn.Module,
        number: int,
        watched: Sequence[torch.nn.Module],
        until: torch.nn.Module | None = None,
    ) -> Inputs:
        """Runs the layer, and stops early if it reaches the watched module `until`."""
        seen: Inputs = {}

        def record(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            first, *rest = (*args, *kwargs.values())
            seen.setdefault(module, (first.flatten(0, -2).clone(), *rest))
            if module is until:
                raise _SeenEnoughError

        with ExitStack() as hooks, suppress(_SeenEnoughError):
            for module in watched:
                hooks.callback(module.register_forward_pre_hook(record, with_kwargs=True).remove)
            self.output(layer, number)
        return seen

    def fork(self) -> "Batch":
        """Returns a copy with its own mappings, in which layers leave keys for later ones."""
        own = partial(_with_own_mappings, {})
        calls = [Call(call.args, dict(own(call.kwargs))) for call in self.calls]
        return Batch(self.hidden, self.is_real, calls)


def _with_own_mappings(copies: dict[int, Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in kwargs.items():
        is_mapping = isinstance(value, MutableMapping)
        yield name, copies.setdefault(id(value), copy(value)) if is_mapping else value
