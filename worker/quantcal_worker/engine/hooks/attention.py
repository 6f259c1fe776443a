"""Observes the keys and values as they enter attention."""

from typing import Any

import torch

from quantcal_worker.engine.hooks.base import Hook, HookContext
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.engine.patches import Patches
from quantcal_worker.model.names import cache_key
from quantcal_worker.model.tensor_parallel import heads_of_rank
from quantcal_worker.statistics.observation import Kind, Site

_SPARSE_ATTENTION = "_sparse_indexer_and_attn"
"""On a GPU, DeepSeek-V3.2's attention module holds its projections too, and so its `forward` takes
hidden states. This method gets the latent and the rotary key, as its eighth and ninth arguments."""


class AttentionHook(Hook):
    def __init__(self, name: str, module: Any, context: HookContext) -> None:
        super().__init__(name, module, context)
        # The projection is asked first, because the number of heads may differ between layers.
        projection = context.sibling(name, "qkv_proj")
        heads = getattr(projection, "total_num_kv_heads", context.config.get_total_num_kv_heads())
        own_heads = heads_of_rank(heads, module.num_kv_heads, context.rank, context.ranks)
        # A layer that reads another's cache is given None, or values that it never stores.
        self._target = module.kv_sharing_target_layer_name
        if context.observe_kv and own_heads:
            self.shards = [
                SiteShard(
                    _cache_site(name, side, heads, width, context),
                    own_heads,
                    mirrors=self._target and context.site_name(cache_key(self._target, side)),
                )
                for side, width in (("k", module.head_size), ("v", module.head_size_v))
            ]

    def attach(self, observer: ActivationObserver, patches: Patches) -> None:
        def observe(query: Any, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> None:
            for shard, values in zip(self.shards, (key, value), strict=True):
                observer.observe_heads(shard.site.name, values)

        if self.shards and not self._target:
            patches.before(self.module, "forward", observe)


class LatentAttentionHook(Hook):
    """MLA caches one vector a token, the latent and the rotary key, and all ranks hold it.

    The latent is also the input of kv_b_proj. That module cannot be hooked: vLLM skips it for
    short queries, and runs it again on the earlier chunks of a long one.
    """

    def __init__(self, name: str, module: Any, context: HookContext) -> None:
        super().__init__(name, module, context)
        self.covers = [module.kv_b_proj]
        projection = context.name_of(module.kv_b_proj)
        self._latent = Site(context.site_name(projection), Kind.LINEAR)
        self._cache = None
        self.shards = [context.shard_of(self._latent)]
        if context.observe_kv and context.rank == 0:
            attention = f"{projection.rpartition('.')[0]}.attn"
            self._cache = _cache_site(attention, "k", 1, module.head_size, context)
            self.shards.append(SiteShard(self._cache, range(1)))

    def attach(self, observer: ActivationObserver, patches: Patches) -> None:
        def observe(
            q: Any, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, *_: Any, **__: Any
        ) -> None:
            observer.observe_rows(self._latent.name, kv_c_normed)
            if self._cache:
                entry = torch.cat([kv_c_normed, k_pe.flatten(1)], dim=1)
                observer.observe_heads(self._cache.name, entry)

        if hasattr(self.module, _SPARSE_ATTENTION):
            patches.before(self.module, _SPARSE_ATTENTION, lambda *args: observe(*args[6:9]))
        else:
            patches.before(self.module, "forward", observe)


def _cache_site(attention: str, side: str, heads: int, width: int, context: HookContext) -> Site:
    pattern_type = "float16" if context.config.dtype == torch.float16 else "bfloat16"
    name = context.site_name(cache_key(attention, side))
    # The artifacts have no place for a draft's searched scales.
    return Site(name, Kind.KV, heads, width, None if context.is_draft else pattern_type)
