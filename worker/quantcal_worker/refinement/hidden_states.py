"""Holds the rows' hidden states between two layers, with what each layer is called with."""

from collections.abc import Iterator, MutableMapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """A layer's arguments other than the hidden states, such as its mask and its positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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

    def fork(self) -> "Batch":
        """Returns a copy with its own mappings, in which layers leave keys for later ones."""
        own = partial(_with_own_mappings, {})
        calls = [Call(call.args, dict(own(call.kwargs))) for call in self.calls]
        return Batch(self.hidden, self.is_real, calls)


def _with_own_mappings(copies: dict[int, Any], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in kwargs.items():
        is_mapping = isinstance(value, MutableMapping)
        yield name, copies.setdefault(id(value), copy(value)) if is_mapping else value
