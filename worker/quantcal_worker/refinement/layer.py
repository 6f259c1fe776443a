"""Refines the modules of one layer, in the order in which the layer runs them."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

import torch

from quantcal_worker.common.packing import spans
from quantcal_worker.quantization.fake_quant import FakeQuant
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.plan import FusedModule
from quantcal_worker.quantization.scaling import Rounded
from quantcal_worker.refinement.decoder import Decoder, Load
from quantcal_worker.refinement.experts import RoutedTokens, Weight
from quantcal_worker.refinement.hidden_states import Batch
from quantcal_worker.refinement.importance import drift_of, importance_of
from quantcal_worker.refinement.passes import Passes, Seen
from quantcal_worker.refinement.scale_choice import ScaleRule
from quantcal_worker.refinement.solver import HESSIAN_VALUES, Problem, solve
from quantcal_worker.refinement.sums import Sums

InputRule = Callable[[FusedModule], FakeQuant | None]
"""Returns how an engine rounds a module's input, if it does."""

_JOINS_THE_RESIDUAL: Final = re.compile(r".*\blayers\.\d+\.\w+\.(o|out|down)_proj")


class LayerRefiner:
    """Holds the layer twice: as the source has it, and with the modules that are rounded so far."""

    def __init__(
        self,
        decoder: Decoder,
        number: int,
        load: Load,
        layout: Layout,
        input_rule: InputRule,
        exact: Sequence[Batch],
        drifted: Sequence[Batch],
    ) -> None:
        """`drifted` has the same rows as `exact`, as the quantized layers have left them."""
        self._layout, self._input_rule = layout, input_rule
        self._exact, self._drifted = exact, drifted
        self._source = Passes(decoder.layer(number, load), number, exact)
        self._quantized = Passes(decoder.layer(number, load), number, drifted)
        self._originals = decoder.linears(number, self._source.layer)
        self._copies = decoder.linears(number, self._quantized.layer)
        self._expert_modules = decoder.expert_modules(number)
        self._rounded: dict[str, Rounded] = {}

    def refine(self, modules: Sequence[FusedModule]) -> dict[str, Rounded]:
        """Returns the result for each member, and moves both lists of batches past the layer."""
        source, originals = self._source, self._originals
        linears = {originals[m.members[0]]: m for m in modules if m.members[0] in originals}
        by_output = [each for each, module in linears.items() if self._is_known_by_output(module)]
        source.run_experts()
        outputs, traces = source.trace([*linears, *filter(None, [source.experts])], by_output)
        self._importance = list(map(importance_of, self._exact, outputs))
        # A module that the layer never calls is left to the usual rounding.
        for called, trace in traces.items():
            if called in linears:
                self._refine_linear(linears[called], trace)
            else:
                self._refine_experts(trace)
        outputs += self._quantized.outputs()
        for batch, output in zip([*self._exact, *self._drifted], outputs, strict=True):
            batch.hidden = output
        return self._rounded

    def _is_known_by_output(self, module: FusedModule) -> bool:
        """Of the source's pass, a module keeps its narrower side, or the one in the residual."""
        rows, columns = self._originals[module.members[0]].get_parameter("weight").shape
        return len(module.members) == 1 and (rows <= columns or bool(self._residual_factor(module)))

    def _refine_linear(self, module: FusedModule, trace: deque[Seen]) -> None:
        self._solve([module], [self._linear_problem(module, trace)])
        for member in module.members:
            linear, values = self._copies[member], self._rounded[member]
            weight = values.expanded(module.scheme.weights).to(linear.get_parameter("weight"))
            linear.weight = torch.nn.Parameter(weight, requires_grad=False)
            if rule := self._input_rule(module):
                linear.register_forward_pre_hook(partial(_round_input, rule))

    def _linear_problem(self, module: FusedModule, trace: deque[Seen]) -> Problem:
        """Uses up the trace, to make room for the solver."""
        originals = [self._originals[member] for member in module.members]
        weight = torch.cat([each.get_parameter("weight") for each in originals])
        by_output, factor = self._is_known_by_output(module), self._residual_factor(module)
        sums = Sums(weight, by_output)
        inputs = self._quantized.inputs(self._copies[module.members[0]])
        for given, importance in zip(inputs, self._importance, strict=True):
            exact = trace.popleft()
            misses = exact.rows - (originals[0](given.rows) if by_output else given.rows)
            if factor:
                misses += drift_of(exact.residual, given.residual, importance) / factor
            rows_per_token = len(misses) // len(importance)
            sums.add(given.rows, misses, importance.repeat_interleave(rows_per_token))
        return sums.problem

    def _refine_experts(self, trace: deque[Seen]) -> None:
        exact = torch.cat([trace.popleft().rows for _ in range(len(trace))])
        given, ids, gates = routed = self._quantized.routed()
        (first, second), modules = self._expert_modules, self._layout.plan.modules
        source, quantized = self._source.experts, self._quantized.experts
        if source and quantized and first[0] in modules:
            importance = gates.float() * torch.cat(self._importance)[:, None]
            tokens = RoutedTokens(source, quantized, exact, given, ids, importance)
            count = max(1, HESSIAN_VALUES[ids.device.type] // max(source.first[0]().shape) ** 2)
            for names, problem_of, weights in (
                (first, tokens.first_problem, quantized.first),
                (second, tokens.second_problem, quantized.second),
            ):
                for experts in spans(len(names), count):
                    batch = [modules[names[expert]] for expert in experts]
                    self._solve(batch, list(map(problem_of, experts)))
                    for expert, module in zip(experts, batch, strict=True):
                        weights[expert] = self._expanding(module, given.dtype)
        self._quantized.run_experts(routed)

    def _residual_factor(self, module: FusedModule) -> float | None:
        """Returns the factor with which a module's output joins the residual stream, if it does."""
        config = self._layout.source.config
        if _JOINS_THE_RESIDUAL.fullmatch(module.name):
            return config.family.residual_factor(config.document)
        return None

    def _solve(self, modules: Sequence[FusedModule], problems: Sequence[Problem]) -> None:
        first, layout = modules[0], self._layout
        linears = [layout.linear(first, member) for member in first.members]
        scale_dtype, heights = layout.format.scale_dtype(linears[0]), [e.rows for e in linears]
        solved = solve(ScaleRule(first.scheme, first.observer, scale_dtype, heights), problems)
        for module, members in zip(modules, solved, strict=True):
            self._rounded |= zip(module.members, members, strict=True)

    def _expanding(self, module: FusedModule, dtype: torch.dtype) -> Weight:
        members, args = [self._rounded[member] for member in module.members], module.scheme.weights
        return lambda: torch.cat([member.expanded(args) for member in members]).to(dtype)


def _round_input(rule: FakeQuant, _: object, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Later modules make up for this too. A sink's input is rounded alike in every row."""
    return rule.apply(inputs[0])
