"""Where a model is observed: one kind of tap for each kind of module."""

from typing import Any, Protocol

import torch
from vllm.distributed import (
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
)
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.linear import LinearBase

from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.engine.patches import Patches
from quantcal_worker.statistics.names import cache_key
from quantcal_worker.statistics.observation import Kind, Site


class Tap(Protocol):
    shares: list[Share]

    def attach(self, collector: Collector, patches: Patches) -> None: ...


def find_taps(model: torch.nn.Module, model_config: Any, *, observe_kv: bool) -> list[Tap]:
    taps: list[Tap] = []
    for name, module in model.named_modules():
        if isinstance(module, LinearBase):
            taps.append(LinearTap(name, module))
        elif isinstance(module, Attention) and observe_kv:
            taps.append(AttentionTap(name, module, model_config))
    return taps


class LinearTap:
    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self._name, self._module = name, module
        first_rank = get_tensor_model_parallel_rank() == 0
        self.shares = [Share(Site(name, Kind.LINEAR), range(1), counts_tokens=first_rank)]

    def attach(self, collector: Collector, patches: Patches) -> None:
        def observe(values: torch.Tensor, *_: Any, **__: Any) -> None:
            collector.see_rows(self._name, values)

        patches.before(self._module, "forward", observe)


class AttentionTap:
    def __init__(self, name: str, module: Any, model_config: Any) -> None:
        self._module = module
        heads = model_config.get_total_num_kv_heads()
        mine = heads_of_rank(
            heads,
            module.num_kv_heads,
            get_tensor_model_parallel_rank(),
            get_tensor_model_parallel_world_size(),
        )
        pattern_type = "float16" if model_config.dtype == torch.float16 else "bfloat16"
        self.shares = [
            Share(Site(cache_key(name, side), Kind.KV, heads, width, pattern_type), mine)
            for side, width in (("k", module.head_size), ("v", module.head_size_v))
            if mine
        ]

    def attach(self, collector: Collector, patches: Patches) -> None:
        def observe(query: Any, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> None:
            for share, values in zip(self.shares, (key, value), strict=True):
                collector.see_heads(share.site.name, values)

        if self.shares:
            patches.before(self._module, "forward", observe)


def heads_of_rank(total: int, local: int, rank: int, ranks: int) -> range:
    """The global indices of a rank's KV heads. Of the ranks that hold copies, the first counts."""
    copies = local * ranks // total
    if rank % copies:
        return range(0)
    first = rank // copies * local
    return range(first, first + local)
