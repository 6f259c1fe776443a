"""Adds noise to one module's inputs, which acts on its output much as rounding its weights does."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank

from quantcal_worker.engine.modules import modules_by_key
from quantcal_worker.engine.patches import Patches


def attach(model: Any, key: str, size: float, patches: Patches) -> bool:
    """Returns whether the model has the module. The same rows always get the same noise."""
    if (module := dict(modules_by_key([model])).get(key)) is None:
        return False
    seed = zlib.crc32(f"{key}/{get_tensor_model_parallel_rank()}".encode())
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)

    def run(original: Callable[..., Any], /, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        noise = torch.randn(x.shape, generator=generator, device=x.device)
        noise *= size * x.float().square().mean(-1, keepdim=True).sqrt()
        return original((x + noise).to(x.dtype), *args, **kwargs)

    if hasattr(module, "routed_experts"):
        # The router has chosen by now, as it would have with quantized experts.
        patches.around(module.routed_experts, "forward_modular", run)
    else:
        # Otherwise, in an FP8 model, vLLM quantizes the input in the kernel that produces it.
        module.requires_unquantized_input = True
        patches.around(module, "forward", run)
    return True
