"""Observes the inputs of both matmuls of the routed experts, expert by expert.

The second input is taken from the backend's own buffer, whose rows follow the flattened expert ids.
Computing it again from the weights would be silently wrong wherever a backend repacks them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.linear import LinearBase

from quantcal_worker.engine.hooks.base import Hook, HookContext
from quantcal_worker.engine.observers.activations import ActivationObserver
from quantcal_worker.engine.patches import Patches
from quantcal_worker.statistics.observation import Kind, Site

Method = Callable[..., Any]
_LINEAR = (LinearBase, torch.nn.Linear)


def backend_of(experts: Any) -> Any:
    """Returns the object that runs the experts' `activation`, if any."""
    return getattr(experts.routed_experts.quant_method.moe_kernel, "fused_experts", None)


def _first_input(experts: Any, x: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    """Returns what the first matmul takes. Llama 4 weights a token before its one expert."""
    if experts.routed_experts.apply_router_weight_on_input:
        return x * topk_weights.to(x.dtype)
    return x


class ExpertsHook(Hook):
    """The sites are `gate_up_proj` and `down_proj`, even for experts that have no gate."""

    def __init__(self, name: str, module: Any, context: HookContext) -> None:
        super().__init__(name, module, context)
        # No MXFP4 backend shows its second input, and such experts are published as they are.
        if module.routed_experts.quant_method.moe_quant_config.weight_quant_dtype == "mxfp4":
            return
        config = module.moe_config
        self._gate_up, self._down = (
            Site(
                context.site_name(f"{name}.{matmul}"),
                Kind.EXPERTS,
                slots=config.num_experts,
                per_token=config.experts_per_token,
            )
            for matmul in ("gate_up_proj", "down_proj")
        )
        down = context.shard_of(
            self._down, split=config.tp_size > 1 or config.use_ep, by_expert=True
        )
        if config.use_ep:
            # Each rank sees every column, but only of the tokens that its own experts take.
            channels = down.channels and replace(down.channels, index=0)
            down = replace(down, counts_tokens=True, channels=channels)
        self.shards = [context.shard_of(self._gate_up), down]
        # Gemma 4's router is no linear module, and takes another tensor than its experts do.
        routers = (context.sibling(name, router) for router in ("gate", "router"))
        self._router = next((router for router in routers if isinstance(router, _LINEAR)), None)
        self._ids: torch.Tensor | None = None
        """This rank's chosen experts. They are set only while this layer runs, because layers share
        patched objects."""

    def attach(self, observer: ActivationObserver, patches: Patches) -> None:
        if not self.shards:
            return
        self._observer = observer
        patches.around(self.module.routed_experts, "forward_modular", self._run_experts)
        # With no backend nothing is counted at down_proj, and the unit's check names that site.
        if (backend := backend_of(self.module)) is not None:
            patches.around(backend, "activation", self._activate)
        if getattr(backend, "block_shape", None):
            patches.before(_custom_ops, "silu_and_mul_per_block_quant", self._activate_unfused)
        if self._router is not None:
            # The router, the shared experts and the routed ones all take the same tensor.
            hold = partial(observer.hold, channels=bool(self.shards[0].channels))
            patches.before(self._router, "forward", lambda x, *_, **__: hold(x))
            patches.around(self.module, "forward", self._run_and_release)

    def _run_experts(
        self, original: Method, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **rest: Any
    ) -> Any:
        values = _first_input(self.module, x, topk_weights)
        self._observer.observe_routed(self._gate_up.name, values, topk_ids)
        self._ids = topk_ids
        if (places := self.module.expert_map) is not None:
            # The backend never writes the rows of other ranks' experts, so they pass for padding.
            self._ids = topk_ids.where(places[topk_ids] >= 0, -1)
        try:
            return original(x, topk_weights, topk_ids, **rest)
        finally:
            self._ids = None

    def _activate(
        self, original: Method, kind: Any, output: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(kind, output, *args, **kwargs)
        if self._ids is not None:
            self._observer.observe_routed(self._down.name, output, self._ids.reshape(-1, 1))

    def _activate_unfused(self, gate_up: torch.Tensor, **_: Any) -> None:
        """Computes the activation again, because block-FP8 experts fuse it with quantization."""
        if self._ids is not None:
            output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
            backend_of(self.module).activation(MoEActivation.SILU, output, gate_up)

    def _run_and_release(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._observer.release()
