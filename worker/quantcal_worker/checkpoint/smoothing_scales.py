"""Chooses one layer's smoothing scales, and folds them into the tensors on both sides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

import torch

from quantcal_worker.checkpoint.compute_device import ComputeDevice
from quantcal_worker.model.weights import WeightReader
from quantcal_worker.quantization.channel_stats import LayerStats
from quantcal_worker.quantization.layout import LayerPlan, Layout
from quantcal_worker.quantization.plan import QuantizationPlan, SmoothingMapping
from quantcal_worker.quantization.smoothquant import choose_scales, scales_for_refinement

_SAMPLED_MODULES: Final = 8
_SAMPLED_ROWS: Final = 384


@dataclass(frozen=True)
class SmoothingScales:
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """A module's rows and bias, or a norm's weight, are divided by these."""
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """A module's columns are multiplied by these."""
    offsets: dict[str, int] = field(default_factory=dict)
    """What a norm adds to its weight before it multiplies."""

    def add(
        self,
        mapping: SmoothingMapping,
        scales: torch.Tensor,
        plan: QuantizationPlan,
        weights: WeightReader,
    ) -> None:
        """Divides the input of the mapping's readers by `scales`."""
        # A module that is stored fused has the gate's rows first, and those stay as they are.
        gates = scales.new_ones(
            weights.tensors[f"{mapping.smooth_layer}.weight"].shape[0] - len(scales)
        )
        self.outputs[mapping.smooth_layer] = torch.cat([gates, scales ** (1 / mapping.power)])
        self.offsets[mapping.smooth_layer] = mapping.offset
        readers = (*plan.members_of(mapping.balance_layers), *mapping.routers)
        self.inputs.update(dict.fromkeys(readers, scales))

    def folded(self, name: str, values: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        """Returns these rows of the named tensor, in float32 if any scale applies to it."""
        module, _, suffix = name.rpartition(".")
        if offset := self.offsets.get(module):
            values = (values.float() + offset) / self.outputs[module].to(values.device) - offset
        elif module in self.outputs:
            scales = self.outputs[module][rows].to(values.device)
            values = values / (scales[:, None] if values.ndim == 2 else scales)
        if module in self.inputs and suffix == "weight":
            values = values * self.inputs[module].to(values.device)
        return values


def smoothing_scales(
    layer: LayerPlan, layout: Layout, stats: LayerStats, compute: ComputeDevice, *, is_refined: bool
) -> SmoothingScales:
    plan = layout.plan

    def choose(mapping: SmoothingMapping) -> torch.Tensor | None:
        readers = mapping.balance_layers
        if (inputs := stats.of(readers[0])) is None:
            return None
        # Where readers differ, as SlimQuant's shared and routed experts do, most of them decide.
        scheme = plan.modules[readers[len(readers) // 2]].scheme
        sample = _sample(plan.members_of(readers), layout.weights)
        dtypes = {args.dtype for args in (scheme.weights, scheme.input_activations) if args}
        if is_refined and all(dtype.num_bits == 4 for dtype in dtypes):
            chosen = scales_for_refinement(scheme, sample, inputs.mean_square)
            return _lossless(chosen, mapping, layout.weights)
        known = (sample, inputs.mean_square, inputs.amax)
        chosen = choose_scales(scheme, *(each.to(compute.device) for each in known))
        return _lossless(chosen.cpu(), mapping, layout.weights)

    scales, found = SmoothingScales(), compute.map(choose, layer.smoothing)
    for mapping, chosen in zip(layer.smoothing, found, strict=True):
        if chosen is not None:
            scales.add(mapping, chosen, plan, layout.weights)
    return scales


def _sample(readers: Sequence[str], weights: WeightReader) -> torch.Tensor:
    names = [f"{module}.weight" for module in readers[:: -(-len(readers) // _SAMPLED_MODULES)]]
    share = _SAMPLED_ROWS // len(names)
    rows = (range(min(share, weights.tensors[name].shape[0])) for name in names)
    return torch.cat([weights.load(n, r).float() for n, r in zip(names, rows, strict=True)])


def _lossless(
    scales: torch.Tensor, mapping: SmoothingMapping, weights: WeightReader
) -> torch.Tensor:
    """Adjusts the scales so that a 16-bit norm or router takes them with no rounding error.

    A norm with an offset is not exact even in powers of two, so a router beside it is rounded.
    """
    if mapping.routers and not mapping.offset:
        return scales.log2().round().exp2()
    name = f"{mapping.smooth_layer}.weight"
    if len(weights.tensors[name].shape) > 1:
        return scales
    norm = weights.load(name)
    gain = norm.float() + mapping.offset
    rounded = (gain / scales - mapping.offset).to(norm.dtype).float() + mapping.offset
    return torch.where((rounded != 0) & (gain != 0) & rounded.isfinite(), gain / rounded, 1)
