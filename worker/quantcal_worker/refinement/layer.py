"""Refines the modules of one layer, in the order in which the layer runs them."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Final

import torch

from quantcal_worker.common.packing import spans
from quantcal_worker.quantization.fake_quant import FakeQuant
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.plan import FusedModule
from quantcal_worker.quantization.scaling import Rounded
from quantcal_worker.refinement.decoder import Decoder, Load
from quantcal_worker.refinement.experts import Experts, RoutedTokens, Weight
from quantcal_worker.refinement.hidden_states import Batch
from quantcal_worker.refinement.solver import Problem, Solver
from quantcal_worker.refinement.sums import Sums

InputRule = Callable[[FusedModule], FakeQuant | None]
"""Returns how an engine rounds a module's input, if it does."""

_JOINS_THE_RESIDUAL: Final = re.compile(r".*\blayers\.\d+\.\w+\.(o|out|down)_proj")
_HESSIAN_VALUES: Final = {"cuda": 2**28, "cpu": 2**23}
"""Experts are solved in batches whose Hessians hold so many values."""


class LayerRefiner:
    """Holds the layer twice: as the source has it, and with the modules that are rounded so far."""

    def __init__(
        self,
        decoder: Decoder,
        number: int,
        load: Load,
        layout: Layout,
        input_rule: InputRule,
        *,
        corrects: bool,
    ) -> None:
        self._decoder, self._number = decoder, number
        self._layout, self._input_rule, self._corrects = layout, input_rule, corrects
        self.source, self.quantized = decoder.layer(number, load), decoder.layer(number, load)
        self.rounded: dict[str, Rounded] = {}
        """The result for each member of a fused module."""

    def refine(
        self,
        modules: Sequence[FusedModule],
        exact: Sequence[Batch],
        drifted: Sequence[Batch],
        importance: Sequence[torch.Tensor],
    ) -> None:
        """`drifted` has the same rows as `exact`, as the quantized layers have left them."""
        self._batches = list(zip(exact, drifted, importance, strict=True))
        originals = self._decoder.linears(self._number, self.source)
        copies = self._decoder.linears(self._number, self.quantized)
        steps: dict[torch.nn.Module, Callable[[], None]] = {}
        for module in modules:
            if module.members[0] in originals:
                pair = ([each[member] for member in module.members] for each in (originals, copies))
                steps[originals[module.members[0]]] = partial(self._refine_linear, module, *pair)
        first, second = self._decoder.expert_modules(self._number)
        if first and first[0] in self._layout.plan.modules:
            steps[_experts_in(self.source)] = partial(self._refine_experts, first, second)
        # A module that the layer never calls is left to the usual rounding.
        for called in exact[0].inputs(self.source, self._number, list(steps)):
            steps[called]()

    def _refine_linear(
        self,
        module: FusedModule,
        originals: Sequence[torch.nn.Module],
        copies: Sequence[torch.nn.Module],
    ) -> None:
        weight = torch.cat([each.get_parameter("weight") for each in originals])
        sums, factor = Sums(weight, corrects=self._corrects), self._residual_factor(module)
        for (x, before), (y, now), importance in self._inputs(originals[0], copies[0]):
            drift = _drift(before, now, importance) / factor if factor else None
            sums.add(x[0], y[0], importance.repeat_interleave(len(x[0]) // len(importance)), drift)
        self._solve([module], [sums.problem])
        for member, linear in zip(module.members, copies, strict=True):
            values = self.rounded[member].expanded(module.scheme.weights).to(weight.dtype)
            linear.weight = torch.nn.Parameter(values, requires_grad=False)
            if rule := self._input_rule(module):
                linear.register_forward_pre_hook(partial(_round_input, rule))

    def _refine_experts(self, first: Sequence[str], second: Sequence[str]) -> None:
        source, quantized = _experts_in(self.source), _experts_in(self.quantized)
        exact, given, ids, importance = _joined(
            (x[0], y[0], y[1], y[2].float() * importance[:, None])
            for (x, _), (y, _), importance in self._inputs(source, quantized)
        )
        tokens = RoutedTokens(source, quantized, exact, given, ids, importance, self._corrects)
        count = max(1, _HESSIAN_VALUES[given.device.type] // max(source.first[0]().shape) ** 2)
        matmuls = (
            (first, tokens.first_problem, quantized.first),
            (second, tokens.second_problem, quantized.second),
        )
        for names, problem_of, weights in matmuls:
            for experts in spans(len(names), count):
                modules = [self._layout.plan.modules[names[expert]] for expert in experts]
                self._solve(modules, list(map(problem_of, experts)))
                for expert, module in zip(experts, modules, strict=True):
                    weights[expert] = self._expanding(module, given.dtype)

    def _inputs(
        self, original: torch.nn.Module, copy: torch.nn.Module
    ) -> Iterator[tuple["_Seen", "_Seen", torch.Tensor]]:
        """Yields what the module gets of each batch, in the source and in the quantized model."""
        for exact, drifted, importance in self._batches:
            x = self._seen(exact, self.source, original)
            yield x, self._seen(drifted, self.quantized, copy) if self._corrects else x, importance

    def _seen(self, batch: Batch, layer: torch.nn.Module, module: torch.nn.Module) -> "_Seen":
        norms = [each for name, each in layer.named_children() if name.endswith("norm")]
        *earlier, own = batch.inputs(layer, self._number, [*norms, module], until=module).values()
        return own, earlier[-1][0] if earlier else own[0]

    def _residual_factor(self, module: FusedModule) -> float | None:
        """Returns the factor with which a module's output joins the residual stream, if it does."""
        config = self._layout.source.config
        if self._corrects and _JOINS_THE_RESIDUAL.fullmatch(module.name):
            return config.family.residual_factor(config.document)
        return None

    def _solve(self, modules: Sequence[FusedModule], problems: Sequence[Problem]) -> None:
        first, layout = modules[0], self._layout
        linears = [layout.linear(first, member) for member in first.members]
        scale_dtype, heights = layout.format.scale_dtype(linears[0]), [e.rows for e in linears]
        solved = Solver(first.scheme, first.observer, scale_dtype, heights).solve(problems)
        for module, members in zip(modules, solved, strict=True):
            self.rounded |= zip(module.members, members, strict=True)

    def _expanding(self, module: FusedModule, dtype: torch.dtype) -> Weight:
        members, args = [self.rounded[member] for member in module.members], module.scheme.weights
        return lambda: torch.cat([member.expanded(args) for member in members]).to(dtype)


_Seen = tuple[tuple[torch.Tensor, ...], torch.Tensor]
"""A module's arguments, and the residual stream as the last norm before the module saw it."""


def _round_input(rule: FakeQuant, _: object, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Later modules make up for this too. A sink's input is rounded alike in every row."""
    return rule.apply(inputs[0])


def _drift(exact: torch.Tensor, drifted: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """A sink's drift is as large as the sink, and would outweigh all other tokens' errors."""
    excess = exact.float().square().mean(1).sqrt() * importance
    return ((exact - drifted) / excess.clamp(min=1)[:, None]).to(exact.dtype)


def _joined(batches: Iterable[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Joins each field over the batches, and frees its parts before it joins the next."""
    fields = deque(zip(*batches, strict=True))
    while fields:
        yield torch.cat(fields.popleft())


def _experts_in(layer: torch.nn.Module) -> Experts:
    return next(each for each in layer.modules() if isinstance(each, Experts))
