"""Rounds a plain model's inputs, keys and values as a quantized model's kernels would."""

from collections.abc import Mapping, Sequence
from typing import Final, Self

import torch
from pydantic import BaseModel, RootModel
from torch.nn import functional

from quantcal_api.schemes import QuantDType, QuantizationArgs
from quantcal_worker.model.names import attention_blocks, cache_site, site_of
from quantcal_worker.model.tensor_parallel import heads_on_rank
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.plan import QuantizationPlan
from quantcal_worker.quantization.scaling import nearest

_TINY: Final = 1e-30
"""This stands in for a scale of zero, which nothing can be divided by."""


class FakeQuant(BaseModel):
    dtype: QuantDType
    scales: list[float] = []
    """One scale, or one for each head. With none, each vector is scaled by its own peak."""
    group_size: int | None = None
    """With this, each group of a vector is scaled by its own peak."""
    scale_dtype: str | None = None
    """The type that the groups' scales are rounded to. `scales` then has any global scale."""

    @classmethod
    def of(cls, inputs: QuantizationArgs, scales: Sequence[float] = ()) -> Self:
        settings = inputs.model_dump(include=set(cls.model_fields), by_alias=False)
        return cls(**settings, scales=list(scales))

    def on_rank(self, rank: int, ranks: int) -> "FakeQuant":
        return self.model_copy(update={"scales": heads_on_rank(self.scales, rank, ranks)})

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        exact, columns = values.float(), values.shape[-1]
        if size := self.group_size:
            exact = functional.pad(exact, (0, -columns % size)).unflatten(-1, (-1, size))
        scales = self._scales_of(exact)
        rounded = nearest(exact / scales, self.dtype) * scales
        return rounded.view(*values.shape[:-1], -1)[..., :columns].to(values.dtype).contiguous()

    def _scales_of(self, values: torch.Tensor) -> torch.Tensor:
        if self.scales and not self.scale_dtype:
            return values.new_tensor(self.scales)[:, None]
        fitting = (values.abs().amax(-1, keepdim=True) / self.dtype.max).clamp(min=_TINY)
        if self.scale_dtype == "float8_e4m3fn":
            # NVFP4's kernels take the nearest scale, which may clip, and may be zero.
            (unit,) = self.scales
            return (nearest(fitting / unit, QuantDType.FP8) * unit).clamp(min=_TINY)
        # MX kernels take the next power of two, so they never clip.
        return fitting.log2().ceil().exp2() if self.scale_dtype else fitting


class FakeQuantRules(RootModel[dict[str, FakeQuant]]):
    """The rule of each site."""


def input_rules(plan: QuantizationPlan, stored: Mapping[str, list[float]]) -> FakeQuantRules:
    """`stored` has the scales of the static sites."""
    sites = {site_of(name): each.scheme.input_activations for name, each in plan.modules.items()}
    return FakeQuantRules(
        {site: FakeQuant.of(args, stored.get(site, ())) for site, args in sites.items() if args}
    )


def fake_quant_rules(layout: Layout, stored: Mapping[str, list[float]]) -> FakeQuantRules:
    """Adds the rules of keys and values to those of the inputs."""
    plan, rules = layout.plan, input_rules(layout.plan, stored).root
    # With both sides dynamic, the plan lists no attention block.
    for attention in dict(plan.kv_scales) or attention_blocks(layout.weights.tensors):
        for side in plan.kv_cache:
            site = cache_site(attention, side)
            rules[site] = FakeQuant(dtype=QuantDType.FP8, scales=stored.get(site, []))
    return FakeQuantRules(rules)
