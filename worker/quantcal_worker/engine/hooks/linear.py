"""Observes the input of a linear module."""

from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.linear import RowParallelLinear

from quantcal_worker.engine.hooks.base import Hook, HookContext
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.patches import Patches
from quantcal_worker.statistics.observation import Kind, Site


class LinearHook(Hook):
    def __init__(self, name: str, module: Any, context: HookContext) -> None:
        super().__init__(name, module, context)
        calls = next(
            (n for end, n in context.family.calls_per_token.items() if name.endswith(end)), 1
        )
        self._site = Site(context.site_name(name), Kind.LINEAR, per_token=calls)
        by_rows = isinstance(module, RowParallelLinear) and module.tp_size > 1
        self.shards = [context.shard_of(self._site, split=by_rows and module.input_is_parallel)]
        if name.endswith(".in_proj_ba") and context.sibling(name, "in_proj_qkvz") is not None:
            # A gated delta net gives both the same tensor, which need not be read twice.
            twin = self._site.name.removesuffix("ba") + "qkvz"
            self.shards = [replace(self.shards[0], mirrors=twin)]

    def attach(self, observer: ActivationObserver, patches: Patches) -> None:
        def observe(values: torch.Tensor, *_: Any, **__: Any) -> None:
            observer.observe_rows(self._site.name, values)

        # Otherwise, in an FP8 model, vLLM quantizes the input in the kernel that produces it.
        self.module.requires_unquantized_input = True
        if not self.shards[0].mirrors:
            patches.before(self.module, "forward", observe)
