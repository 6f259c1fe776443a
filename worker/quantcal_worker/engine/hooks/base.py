"""Defines the base class of hooks, and what a hook knows of the model around its module."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from quantcal_worker.engine.modules import decoder_modules
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.observers.channels import ChannelShard
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.engine.patches import Patches
from quantcal_worker.model.families import family_of
from quantcal_worker.model.families.base import Family
from quantcal_worker.model.names import DRAFT, module_key
from quantcal_worker.statistics.observation import Site


@dataclass(frozen=True)
class HookContext:
    """The model that a hook is in (the main one or its draft), on one tensor-parallel rank."""

    model: torch.nn.Module
    config: Any
    is_draft: bool
    observe_kv: bool
    observe_channels: bool
    rank: int
    ranks: int

    @property
    def family(self) -> Family:
        return family_of(self.config.hf_config.model_type)

    @cached_property
    def modules(self) -> dict[str, Any]:
        return dict(decoder_modules(self.model))

    def site_name(self, key: str) -> str:
        return DRAFT + key if self.is_draft else key

    def name_of(self, module: torch.nn.Module) -> str:
        return next(name for name, other in self.modules.items() if other is module)

    def sibling(self, name: str, sibling: str) -> Any:
        return getattr(self.modules[name.rpartition(".")[0]], sibling, None)

    def shard_of(self, site: Site, *, split: bool = False, by_expert: bool = False) -> SiteShard:
        """Returns this rank's shard of a site at which every rank sees every token.

        With `split` each rank sees its own range of the columns. Otherwise each sees them all.
        """
        wanted = self.observe_channels and self.family.is_quantizable(module_key(site.name))
        observes_channels = wanted and (split or self.rank == 0)
        channels = ChannelShard(self.rank, by_expert) if observes_channels else None
        return SiteShard(site, range(site.slots), counts_tokens=self.rank == 0, channels=channels)


class Hook(ABC):
    shards: Sequence[SiteShard] = ()
    covers: Sequence[torch.nn.Module] = ()
    """The other modules that this hook observes, which get no hook of their own."""

    def __init__(self, name: str, module: Any, context: HookContext) -> None:
        self.module = module

    @abstractmethod
    def attach(self, observer: ActivationObserver, patches: Patches) -> None: ...
