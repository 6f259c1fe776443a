"""The inputs of both matmuls of the routed experts, expert by expert.

The second input is taken from the backend's own buffer, whose rows follow the flattened expert
ids. Computing it again from the weights would be silently wrong wherever a backend repacks them.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.platforms import current_platform

from quantcal_worker.collect.collector import Collector
from quantcal_worker.engine.cpu.experts import EXPERTS as CPU_EXPERTS
from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.taps.base import Scope, Tap
from quantcal_worker.statistics.observation import Kind, Site

Method = Callable[..., Any]


def backend_of(experts: Any) -> Any:
    """What runs their `activation`, if anything does. One may serve every layer."""
    if current_platform.is_cpu():
        return CPU_EXPERTS
    return getattr(experts.routed_experts.quant_method.moe_kernel, "fused_experts", None)


class ExpertsTap(Tap):
    def __init__(self, name: str, module: Any, scope: Scope) -> None:
        super().__init__(name, module, scope)
        config = module.moe_config
        self._gate_up, self._down = (
            Site(
                scope.site_name(f"{name}.{matmul}"),
                Kind.EXPERTS,
                slots=config.num_experts,
                per_token=config.experts_per_token,
            )
            for matmul in ("gate_up_proj", "down_proj")
        )
        self.shares = [
            scope.columns_of(self._gate_up),
            scope.columns_of(self._down, split=config.tp_size > 1, by_expert=True),
        ]
        self._router = scope.sibling(name, "gate")
        self._ids: torch.Tensor | None = None
        """Set while this layer's experts run. Some of what is patched serves every layer."""

    def attach(self, collector: Collector, patches: Patches) -> None:
        self._collector = collector
        patches.around(self.module.routed_experts, "forward_modular", self._run_experts)
        # With none, nothing is counted at down_proj, and the job fails by that name.
        if (backend := backend_of(self.module)) is not None:
            patches.around(backend, "activation", self._activate)
        if getattr(backend, "block_shape", None):
            patches.before(_custom_ops, "silu_and_mul_per_block_quant", self._activate_beside)
        if self._router is not None:
            # The router, the shared experts and the routed ones all take the same tensor.
            patches.before(self._router, "forward", lambda x, *_, **__: collector.hold(x))
            patches.around(self.module, "forward", self._run_and_release)

    def _run_experts(
        self, original: Method, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **rest: Any
    ) -> Any:
        self._collector.see_routed(self._gate_up.name, x, topk_ids)
        self._ids = topk_ids
        try:
            return original(x, topk_weights, topk_ids, **rest)
        finally:
            self._ids = None

    def _activate(
        self, original: Method, kind: Any, output: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(kind, output, *args, **kwargs)
        if self._ids is not None:
            self._collector.see_routed(self._down.name, output, self._ids.reshape(-1, 1))

    def _activate_beside(self, gate_up: torch.Tensor, **_: Any) -> None:
        """Block-FP8 experts activate and quantize in one kernel, so the values exist nowhere."""
        if self._ids is not None:
            output = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
            backend_of(self.module).activation(MoEActivation.SILU, output, gate_up)

    def _run_and_release(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            self._collector.release()
