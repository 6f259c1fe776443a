"""Rounds a plain model's inputs, keys and values as a quantized model's kernels would."""

from collections.abc import Mapping

import torch
from pydantic import BaseModel, RootModel
from torch.nn import functional

from quantcal_api.schemes import QuantDType
from quantcal_worker.model.names import attention_blocks, cache_site, site_of
from quantcal_worker.model.tensor_parallel import heads_on_rank
from quantcal_worker.quantization.layout import Layout
from quantcal_worker.quantization.scaling import nearest


class FakeQuant(BaseModel):
    dtype: QuantDType
    scales: list[float] = []
    """One scale, or one for each head. With none, each vector is scaled by its own peak."""
    group_size: int | None = None
    """With this, each group of a vector is scaled by its own peak."""

    def on_rank(self, rank: int, ranks: int) -> "FakeQuant":
        return self.model_copy(update={"scales": heads_on_rank(self.scales, rank, ranks)})

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        exact, columns = values.float(), values.shape[-1]
        if size := self.group_size:
            exact = functional.pad(exact, (0, -columns % size)).unflatten(-1, (-1, size))
        if self.scales:
            scales = exact.new_tensor(self.scales)[:, None]
        else:
            scales = (exact.abs().amax(-1, keepdim=True) / self.dtype.max).clamp(min=1e-30)
        rounded = nearest(exact / scales, self.dtype) * scales
        return rounded.view(*values.shape[:-1], -1)[..., :columns].to(values.dtype).contiguous()


class FakeQuantRules(RootModel[dict[str, FakeQuant]]):
    """The rule of each site."""


def fake_quant_rules(layout: Layout, stored: Mapping[str, list[float]]) -> FakeQuantRules:
    """`stored` has the scales of the static sites."""
    plan, rules = layout.plan, {}
    for module in plan.modules.values():
        if inputs := module.scheme.input_activations:
            site = site_of(module.name)
            rules[site] = FakeQuant(
                dtype=inputs.dtype, scales=stored.get(site, []), group_size=inputs.group_size
            )
    # With both sides dynamic, the plan lists no attention block.
    for attention in dict(plan.kv_scales) or attention_blocks(layout.weights.tensors):
        for side in plan.kv_cache:
            site = cache_site(attention, side)
            rules[site] = FakeQuant(dtype=QuantDType.FP8, scales=stored.get(site, []))
    return FakeQuantRules(rules)
