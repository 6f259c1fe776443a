"""Rounds the inputs, keys and values of a 16-bit model as a quantized one's kernels would."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.probes.names import named_modules
from quantcal_worker.engine.taps.experts import backend_of
from quantcal_worker.verification.rounding import Rounding, Roundings

Method = Callable[..., Any]


def attach(models: Iterable[Any], roundings: Roundings, patches: Patches) -> list[str]:
    """Returns the sites for which the engine has no module."""
    left = dict(roundings.root)
    place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
    for name, module in named_modules(models):
        if hasattr(module, "routed_experts") and f"{name}.down_proj" in left:
            matmuls = (left.pop(f"{name}.{matmul}") for matmul in ("gate_up_proj", "down_proj"))
            _Experts(*matmuls).attach(module, patches)
        elif f"{name}.k_cache" in left:
            keys, values = (left.pop(f"{name}.{side}_cache").on_rank(*place) for side in "kv")
            patches.around(module, "forward", partial(_attend, module.num_kv_heads, keys, values))
        elif name in left:
            patches.around(module, "forward", partial(_project, left.pop(name)))
    return list(left)


def _project(rounding: Rounding, forward: Method, /, x: Any, *args: Any, **kwargs: Any) -> Any:
    return forward(rounding.apply(x), *args, **kwargs)


def _attend(
    heads: int, keys: Rounding, values: Rounding, forward: Method, /, *args: Any, **kwargs: Any
) -> Any:
    def cached(rounding: Rounding, x: torch.Tensor | None) -> torch.Tensor | None:
        return x if x is None else rounding.apply(x.reshape(len(x), heads, -1)).view(x.shape)

    query, key, value, *rest = args
    return forward(query, cached(keys, key), cached(values, value), *rest, **kwargs)


class _Experts:
    def __init__(self, gate_up: Rounding, down: Rounding) -> None:
        self._gate_up, self._down = gate_up, down

    def attach(self, module: Any, patches: Patches) -> None:
        self._backend = backend_of(module)
        patches.around(module.routed_experts, "forward_modular", self._run)

    def _run(self, original: Method, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        only_now = Patches()  # The backend may serve other layers too.
        only_now.around(self._backend, "activation", self._activate)
        try:
            return original(self._gate_up.apply(x), *args, **kwargs)
        finally:
            only_now.undo()

    def _activate(
        self, original: Method, kind: Any, output: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(kind, output, *args, **kwargs)
        output.copy_(self._down.apply(output))
