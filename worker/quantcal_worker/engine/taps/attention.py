"""Keys and values as they enter attention."""

from typing import Any

import torch

from quantcal_worker.collect.collector import Collector, Share
from quantcal_worker.collect.heads import heads_of_rank
from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.taps.base import Scope, Tap
from quantcal_worker.statistics.names import cache_key
from quantcal_worker.statistics.observation import Kind, Site


class AttentionTap(Tap):
    def __init__(self, name: str, module: Any, scope: Scope) -> None:
        super().__init__(name, module, scope)
        # The projection knows best, since the number of heads may differ between layers.
        projection = scope.sibling(name, "qkv_proj")
        heads = getattr(projection, "total_num_kv_heads", scope.config.get_total_num_kv_heads())
        mine = heads_of_rank(heads, module.num_kv_heads, scope.rank, scope.ranks)
        # A layer that reads another's cache is given None, or values that it never stores.
        self._target = module.kv_sharing_target_layer_name
        if scope.observe_kv and mine:
            self.shares = [
                Share(
                    _cache_site(name, side, heads, width, scope),
                    mine,
                    mirrors=self._target and scope.site_name(cache_key(self._target, side)),
                )
                for side, width in (("k", module.head_size), ("v", module.head_size_v))
            ]

    def attach(self, collector: Collector, patches: Patches) -> None:
        def observe(query: Any, key: torch.Tensor, value: torch.Tensor, *_: Any, **__: Any) -> None:
            for share, values in zip(self.shares, (key, value), strict=True):
                collector.see_heads(share.site.name, values)

        if self.shares and not self._target:
            patches.before(self.module, "forward", observe)


class LatentAttentionTap(Tap):
    """MLA caches one vector a token, the latent and the rotary key, and all ranks hold it.

    The latent is also the input of kv_b_proj. That module cannot be tapped: vLLM skips it for
    short queries, and runs it again on the earlier chunks of a long one.
    """

    def __init__(self, name: str, module: Any, scope: Scope) -> None:
        super().__init__(name, module, scope)
        self.covers = [module.kv_b_proj]
        projection = scope.name_of(module.kv_b_proj)
        self._latent = Site(scope.site_name(projection), Kind.LINEAR)
        self._cache = None
        self.shares = [scope.columns_of(self._latent)]
        if scope.observe_kv and scope.rank == 0:
            attention = f"{projection.rpartition('.')[0]}.attn"
            self._cache = _cache_site(attention, "k", 1, module.head_size, scope)
            self.shares.append(Share(self._cache, range(1)))

    def attach(self, collector: Collector, patches: Patches) -> None:
        def observe(
            q: Any, kv_c_normed: torch.Tensor, k_pe: torch.Tensor, *_: Any, **__: Any
        ) -> None:
            collector.see_rows(self._latent.name, kv_c_normed)
            if self._cache:
                entry = torch.cat([kv_c_normed, k_pe.flatten(1)], dim=1)
                collector.see_heads(self._cache.name, entry)

        patches.before(self.module, "forward", observe)


def _cache_site(attention: str, side: str, heads: int, width: int, scope: Scope) -> Site:
    pattern_type = "float16" if scope.config.dtype == torch.float16 else "bfloat16"
    name = scope.site_name(cache_key(attention, side))
    # The artifacts have no place for a draft's searched scales.
    return Site(name, Kind.KV, heads, width, None if scope.is_draft else pattern_type)
