"""Rounds the inputs, keys and values of a model whose kernels take them in 16 bits."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from quantcal_worker.engine.hooks.experts import backend_of
from quantcal_worker.engine.modules import modules_by_key
from quantcal_worker.engine.patches import Patches
from quantcal_worker.quantization.fake_quant import FakeQuant, FakeQuantRules

Method = Callable[..., Any]


def attach(models: Iterable[Any], rules: FakeQuantRules, patches: Patches) -> list[str]:
    """Returns the sites for which the engine has no module."""
    unused = dict(rules.root)
    place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
    for name, module in modules_by_key(models):
        if hasattr(module, "routed_experts") and f"{name}.down_proj" in unused:
            matmuls = (unused.pop(f"{name}.{matmul}") for matmul in ("gate_up_proj", "down_proj"))
            _ExpertsFakeQuant(*matmuls).attach(module, patches)
        elif f"{name}.k_cache" in unused:
            keys, values = (unused.pop(f"{name}.{side}_cache").on_rank(*place) for side in "kv")
            patches.around(module, "forward", partial(_attend, module.num_kv_heads, keys, values))
        elif name in unused:
            patches.around(module, "forward", partial(_project, unused.pop(name)))
    return list(unused)


def _project(rule: FakeQuant, forward: Method, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(rule.apply(x), *args, **kwargs)


def _attend(
    heads: int, keys: FakeQuant, values: FakeQuant, forward: Method, /, *args: Any, **kwargs: Any
) -> Any:
    def cached(rule: FakeQuant, x: torch.Tensor | None) -> torch.Tensor | None:
        return x if x is None else rule.apply(x.reshape(len(x), heads, -1)).view(x.shape)

    query, key, value, *rest = args
    return forward(query, cached(keys, key), cached(values, value), *rest, **kwargs)


class _ExpertsFakeQuant:
    def __init__(self, gate_up: FakeQuant, down: FakeQuant) -> None:
        self._gate_up, self._down = gate_up, down

    def attach(self, module: Any, patches: Patches) -> None:
        backend = backend_of(module)
        if backend.quant_dtype:  # Such a backend rounds both inputs itself.
            return
        patches.around(backend, "apply", self._run)
        patches.around(backend, "activation", self._activate)

    def _run(self, original: Method, *, hidden_states: torch.Tensor, **rest: Any) -> Any:
        """By now vLLM has applied the router's weight, in a model that puts it on the input."""
        return original(hidden_states=self._gate_up.apply(hidden_states), **rest)

    def _activate(
        self, original: Method, kind: Any, output: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(kind, output, *args, **kwargs)
        output.copy_(self._down.apply(output))
