"""Runs one layer on the batches as often as its modules need, and records what they see."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from quantcal_worker.refinement.experts import Experts
from quantcal_worker.refinement.hidden_states import Batch


class Seen(NamedTuple):
    rows: torch.Tensor
    """A module's input or its output, as [tokens, channels]."""
    rest: tuple[Any, ...]
    """Its other arguments."""
    residual: torch.Tensor
    """The residual stream, as the last norm before the module saw it."""


class _SeenEnoughError(Exception):
    """Ends a forward pass."""


class Passes:
    def __init__(self, layer: Module, number: int, batches: Sequence[Batch]) -> None:
        self.layer, self._number, self._batches = layer, number, batches
        self.experts = next((each for each in layer.modules() if isinstance(each, Experts)), None)
        self._expert_outputs: Sequence[torch.Tensor] = ()

    def outputs(self) -> list[torch.Tensor]:
        return [self._run(index) for index in range(len(self._batches))]

    def inputs(self, module: Module) -> Iterator[Seen]:
        """Yields what the module gets of each batch. The layer stops there."""
        for index in range(len(self._batches)):
            recorder = _Recorder(self.layer, by_output=())
            with recorder, suppress(_SeenEnoughError):
                recorder.stop_at(module)
                self._run(index)
            yield recorder.seen.pop(module)

    def trace(
        self, modules: Sequence[Module], by_output: Container[Module]
    ) -> tuple[list[torch.Tensor], dict[Module, deque[Seen]]]:
        """Returns the layer's outputs, and what the modules saw, in the order in which they ran."""
        outputs, traces = [], dict[Module, deque[Seen]]()
        for index in range(len(self._batches)):
            with _Recorder(self.layer, by_output) as recorder:
                recorder.watch(modules)
                outputs.append(self._run(index))
            for module, seen in recorder.seen.items():
                traces.setdefault(module, deque()).append(seen)
        return outputs, traces

    def routed(self) -> list[torch.Tensor]:
        """Returns the experts' input, ids and gates, for all batches together."""
        assert self.experts
        fields = zip(*((seen.rows, *seen.rest) for seen in self.inputs(self.experts)), strict=True)
        return list(map(torch.cat, fields))

    def run_experts(self, routed: Sequence[torch.Tensor] = ()) -> None:
        """Runs any experts once, for all later passes. One batch gives each too little work."""
        if self.experts:
            sizes = [len(batch.is_real) for batch in self._batches]
            self._expert_outputs = self.experts(*routed or self.routed()).split(sizes)

    def _run(self, index: int) -> torch.Tensor:
        if self.experts and self._expert_outputs:
            self.experts.known_output = self._expert_outputs[index]
        return self._batches[index].output(self.layer, self._number)


class _Recorder(ExitStack):
    """Holds the hooks of one pass."""

    def __init__(self, layer: Module, by_output: Container[Module]) -> None:
        super().__init__()
        self.seen: dict[Module, Seen] = {}
        self._by_output, self._residual = by_output, torch.empty(0)
        for name, child in layer.named_children():
            if name.endswith("norm"):
                self._hook(child.register_forward_pre_hook, self._record_residual)

    def watch(self, modules: Iterable[Module]) -> None:
        for module in modules:
            self._hook(module.register_forward_hook, self._record)

    def stop_at(self, module: Module) -> None:
        self._hook(module.register_forward_pre_hook, self._stop)

    def _hook(self, register: Callable[..., Any], hook: Callable[..., None]) -> None:
        self.callback(register(hook, with_kwargs=True).remove)

    def _record_residual(self, _: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A layer may add to it in place.
        self._residual = (*args, *kwargs.values())[0].flatten(0, -2).clone()

    def _record(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        first, *rest = (*args, *kwargs.values())
        rows = (output if module in self._by_output else first).flatten(0, -2).clone()
        self.seen.setdefault(module, Seen(rows, tuple(rest), self._residual))

    def _stop(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first, *rest = (*args, *kwargs.values())
        self.seen[module] = Seen(first.flatten(0, -2), tuple(rest), self._residual)
        raise _SeenEnoughError
