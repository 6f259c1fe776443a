"""How a quantized model's kernels round its inputs, keys and values, as rules for a plain one."""

from collections.abc import Mapping

import torch
from pydantic import BaseModel, RootModel
from torch.nn import functional

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.methods import BLOCK, Number
from quantcal_worker.checkpoint.numerics.scaling import nearest
from quantcal_worker.collect.heads import heads_on_rank


class Rounding(BaseModel):
    number: str
    scales: list[float] = []
    """One, or one for each head. With none, each vector is scaled by its own peak."""
    width: int | None = None
    """Or each run of this many of its values is."""

    def on_rank(self, rank: int, ranks: int) -> "Rounding":
        return self.model_copy(update={"scales": heads_on_rank(self.scales, rank, ranks)})

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        number, columns = Number[self.number], values.shape[-1]
        exact = values.float()
        if self.width:
            exact = functional.pad(exact, (0, -columns % self.width)).unflatten(
                -1, (-1, self.width)
            )
        if self.scales:
            scales = exact.new_tensor(self.scales)[:, None]
        else:
            scales = (exact.abs().amax(-1, keepdim=True) / number.most).clamp(min=1e-30)
        rounded = nearest(exact / scales, number) * scales
        return rounded.view(*values.shape[:-1], -1)[..., :columns].to(values.dtype).contiguous()


class Roundings(RootModel[dict[str, Rounding]]):
    """By site."""


def roundings(blueprint: Blueprint, stored: Mapping[str, list[float]]) -> Roundings:
    """`stored` has the scales of the static sites."""
    rules = {}
    for group in blueprint.selection.groups:
        if inputs := group.method.inputs:
            site = modules.site_of(group.name)
            width = BLOCK if group.method.weights.scaled_by == "block" else None
            rules[site] = Rounding(
                number=inputs.number.name, scales=stored.get(site, []), width=width
            )
    # With both sides dynamic, no block has a scale to be known by.
    for attention in dict(blueprint.caches) or modules.attention_blocks(
        blueprint.inventory.tensors
    ):
        for side in blueprint.kv_forms:
            site = modules.cache_site(attention, side)
            rules[site] = Rounding(number=Number.FP8.name, scales=stored.get(site, []))
    return Roundings(rules)
