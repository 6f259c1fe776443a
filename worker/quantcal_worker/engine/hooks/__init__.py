"""Hooks pass the activations of a model's modules to the observer.

Start with `base`. There is one kind of hook for each kind of module, and `find_hooks` picks it.
"""

import re
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase

from quantcal_worker.engine.hooks.attention import AttentionHook, LatentAttentionHook
from quantcal_worker.engine.hooks.base import Hook, HookContext
from quantcal_worker.engine.hooks.experts import ExpertsHook
from quantcal_worker.engine.hooks.linear import LinearHook

_HOOKS: dict[Any, type[Hook]] = {
    LinearBase: LinearHook,
    torch.nn.Linear: LinearHook,
    Attention: AttentionHook,
    MLAAttention: LatentAttentionHook,
    MoERunner: ExpertsHook,
}
_NOT_OBSERVED = re.compile(r"\.(conv1d$|indexer\.)")
"""vLLM keeps a convolution's weights in a linear module that it never calls. It skips parts of an
indexer where a prompt is short. Neither is quantized."""


def find_hooks(context: HookContext) -> list[Hook]:
    hooks = [
        hook(name, module, context)
        for name, module in context.modules.items()
        for module_type, hook in _HOOKS.items()
        if isinstance(module, module_type) and not _NOT_OBSERVED.search(name)
    ]
    covered = {module for hook in hooks for module in hook.covers}
    return [hook for hook in hooks if hook.module not in covered]
