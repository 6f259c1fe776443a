"""Lays out the checkpoints that a search may choose, and estimates what each scheme costs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

from quantcal_api.schemes import UNQUANTIZED, CandidateName, QuantDType
from quantcal_api.spec import Spec
from quantcal_worker.model.names import experts_of, pattern_of, whole_module
from quantcal_worker.plan.types import CollectedStats, Option, SearchRecord
from quantcal_worker.quantization.build import build_plan
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.plan import FusedModule

_WEIGHT_NOISE: Final = {
    QuantDType.INT4: 0.0026,
    QuantDType.FP4: 0.0015,
    QuantDType.FP8: 0.00015,
    QuantDType.INT8: 0.00001,
}
_INPUT_NOISE: Final = {QuantDType.FP4: 0.005, QuantDType.FP8: 0.0007, QuantDType.INT8: 0.0005}
"""The variance of the noise that costs SmolLM2-135M about as much KL as each type does.

These set the first round's aim and rank the candidates. Later rounds go by what was measured.
"""
_UNREFINED: Final = 2
_BOTH_MATMULS: Final = 2
"""Routed experts get noise only before their first matmul, and the second loses about as much."""


@dataclass(frozen=True)
class Candidates:
    spec: Spec
    base: Layout
    """The checkpoint in which the search has changed nothing."""
    collected: CollectedStats

    def layout(self, chosen: Mapping[str, CandidateName]) -> Layout:
        assert self.spec.quantization
        expert_parallel = self.spec.parallelism.expert_parallel
        plan = build_plan(
            self.spec.quantization, self.base.source, self.collected, expert_parallel, chosen
        )
        return replace(self.base, plan=plan)

    @cached_property
    def layouts(self) -> dict[CandidateName, Layout]:
        """For each candidate, the checkpoint in which every module that may take it does.

        Something must stay quantized, so one module of each sort stands for `unquantized`.
        """
        assert self.spec.quantization
        searched = self.base.plan.searched
        examples = list({pattern_of(name): name for name in self._may_stay_unquantized}.values())
        return {
            name: self.layout(dict.fromkeys(examples if name == UNQUANTIZED else searched, name))
            for name in self.spec.quantization.candidates
        }

    @cached_property
    def measured(self) -> list[str]:
        """The quantized modules, as engines run them whole. An MTP layer changes no prediction."""
        drafts = self.base.source.config.draft_prefixes()
        names = (name for name in self.base.plan.modules if not name.startswith(drafts))
        return list(dict.fromkeys(map(whole_module, names)))

    @cached_property
    def sizes(self) -> dict[str, dict[CandidateName, int]]:
        """The bytes of each measured module in each scheme that it may take, its own first."""
        base = self.base
        own = {whole_module(name): module.preset for name, module in base.plan.modules.items()}
        sizes = {name: {own[name]: base.module_bytes[name]} for name in self.measured}
        for scheme, layout in self.layouts.items():
            if scheme != UNQUANTIZED:
                for name in base.plan.searched:
                    sizes[name][scheme] = layout.module_bytes[name]
                continue
            for name in self._may_stay_unquantized:
                sizes[name][scheme] = base.module_weights[name] * base.weights.model_dtype.itemsize
        return sizes

    @property
    def other_bytes(self) -> int:
        return self.base.size_bytes - sum(self.base.module_bytes[name] for name in self.measured)

    def record(self, sensitivities: Mapping[str, float], *, is_refined: bool) -> SearchRecord:
        """A module's KL is its sensitivity times the noise that stands for a scheme's error."""
        noise = {(name, UNQUANTIZED): 0.0 for name in self.measured}
        for layout in (self.base, *self.layouts.values()):
            for name, module in layout.plan.modules.items():
                noise[whole_module(name), module.preset] = _noise(module, is_refined)
        options = {
            name: {
                s: Option(bytes=n, kl=sensitivities[name] * noise[name, s]) for s, n in own.items()
            }
            for name, own in self.sizes.items()
        }
        return SearchRecord(options=options, other_bytes=self.other_bytes)

    @property
    def _may_stay_unquantized(self) -> list[str]:
        """Unless an override keeps a module quantized, the smallest stays so."""
        searched = self.base.plan.searched
        if len(searched) < len(self.measured):
            return searched
        smallest = min(searched, key=self.base.module_weights.__getitem__)
        return [name for name in searched if name != smallest]


def _noise(module: FusedModule, is_refined: bool) -> float:
    weights, inputs = module.scheme.weights, module.scheme.input_activations
    noise = _WEIGHT_NOISE[weights.dtype] * (1 if is_refined else _UNREFINED)
    noise += _INPUT_NOISE[inputs.dtype] if inputs else 0
    return noise * (_BOTH_MATMULS if experts_of(module.name) else 1)
