"""Measures a checkpoint that vLLM cannot run here, by the arithmetic of the loader that can.

`checkpoint.restoring` gives a plain model the stored weights, and these rules round its inputs.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from pydantic import BaseModel, RootModel
from torch.nn import functional

from quantcal_worker.checkpoint import modules
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.methods import BLOCK, Number
from quantcal_worker.checkpoint.numerics.scaling import nearest
from quantcal_worker.planning.plan import Device
from quantcal_worker.statistics.names import cache_key

Head = TypeVar("Head")


def why_emulated(blueprint: Blueprint, device: Device) -> str | None:
    if unknown := blueprint.format.unknown_to_vllm(blueprint.kv_forms):
        return f"vLLM has no loader for {unknown}"
    if device != "cpu":
        return None
    if any(modules.experts_of(group.name) for group in blueprint.selection.groups):
        return "vLLM has no kernel for quantized experts on this CPU"
    return "vLLM has no kernel for w4a8 on a CPU" if blueprint.scheme == "w4a8" else None


def unfit_gpu(blueprint: Blueprint, capability: int | None) -> str | None:
    """Without FP8 arithmetic vLLM would load the weights, and leave the inputs in 16 bits."""
    inputs = (group.method.inputs for group in blueprint.selection.groups)
    if (
        capability
        and capability < 89
        and any(each and each.number is Number.FP8 for each in inputs)
    ):
        return f"a GPU of compute capability {capability / 10} has no FP8 arithmetic"
    return None


def heads_on_rank(heads: Sequence[Head], rank: int, ranks: int) -> list[Head]:
    """Where there are more ranks than heads, neighbours hold copies."""
    first = rank * len(heads) // ranks
    return list(heads[first : first + max(1, len(heads) // ranks)])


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
    blocks = (
        modules.attention_of(name.removesuffix(".weight")) for name in blueprint.inventory.tensors
    )
    # With both sides dynamic, no block has a scale to be known by.
    for attention in dict(blueprint.caches) or filter(None, blocks):
        for side in blueprint.kv_forms:
            site = cache_key(f"{attention}.attn", side)
            rules[site] = Rounding(number=Number.FP8.name, scales=stored.get(site, []))
    return Roundings(rules)
