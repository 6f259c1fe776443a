"""Where a model is observed: one kind of tap for each kind of module."""

from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from quantcal_worker.engine.taps.attention import AttentionTap, LatentAttentionTap
from quantcal_worker.engine.taps.base import Scope, Tap
from quantcal_worker.engine.taps.experts import ExpertsTap
from quantcal_worker.engine.taps.linear import LinearTap

_TAPS: dict[Any, type[Tap]] = {
    LinearBase: LinearTap,
    torch.nn.Linear: LinearTap,
    Attention: AttentionTap,
    MLAAttention: LatentAttentionTap,
    MoERunner: ExpertsTap,
}


def find_taps(scope: Scope) -> list[Tap]:
    taps = [
        tap(name, module, scope)
        for name, module in scope.model.named_modules()
        for module_type, tap in _TAPS.items()
        if isinstance(module, module_type)
    ]
    covered = {module for tap in taps for module in tap.covers}
    return [tap for tap in taps if tap.module not in covered]
