"""Measures the error that each attention or MLP block makes by itself, on one short row.

The source's blocks store their outputs. A checkpoint's block is compared with the stored output,
and then hands that on in place of its own, so that no block inherits another's error.
An image's tokens, which are negative here, are handed on too, but only text counts in the error.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import safetensors.torch
import torch
from vllm.distributed import get_tensor_model_parallel_rank, tensor_model_parallel_all_gather

from quantcal_worker.engine.modules import modules_by_key
from quantcal_worker.engine.patches import Patches
from quantcal_worker.model.names import layer_of

_BLOCK_ENDINGS = ("attn", "attention", "mlp", "moe", "feed_forward", "mixer", "experts")
_ERROR_OF_NAN = 1e9


class BlockProbe(ABC):
    """Wraps each block of a model until `finish`."""

    @torch.inference_mode()
    def __init__(self, model: Any, device: Any, ids: list[int]) -> None:
        tokens = torch.tensor(ids, device=device)
        self._is_text = tokens >= 0
        self._residual = model.embed_input_ids(tokens.clamp(min=0)).float()
        self._patches = Patches()
        for name, module in modules_by_key([model]):
            layer = layer_of(name)
            if layer and layer == name.rpartition(".")[0] and name.endswith(_BLOCK_ENDINGS):
                self._patches.around(module, "forward", partial(self._run, name))
                if name.endswith(".linear_attn") and tokens.is_cuda:
                    # Qwen3.5 calls this directly. `forward` holds the unpatched one.
                    self._patches.around(module, "forward_cuda", partial(self._run, name))

    def finish(self) -> bytes | None:
        """Returns a tensor for each block, on the first rank only."""
        self._patches.undo()
        return None if get_tensor_model_parallel_rank() else safetensors.torch.save(self._results())

    def _run(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) else result
        if torch.is_tensor(output) and output.shape[-1] == self._residual.shape[-1]:
            self._observe(name, output)
        return result

    @abstractmethod
    def _observe(self, name: str, output: torch.Tensor) -> None: ...

    @abstractmethod
    def _results(self) -> dict[str, torch.Tensor]: ...


class BlockOutputProbe(BlockProbe):
    """Keeps the source's outputs. Calibration's engine may run the row in chunks."""

    def __init__(self, model: Any, device: Any, ids: list[int]) -> None:
        super().__init__(model, device, ids)
        self._chunks = defaultdict[str, list[torch.Tensor]](list)

    def _observe(self, name: str, output: torch.Tensor) -> None:
        whole, _ = _over_all_ranks(output)
        self._chunks[name].append(whole.flatten(0, -2).to("cpu", torch.bfloat16, copy=True))

    def _results(self) -> dict[str, torch.Tensor]:
        joined = {name: torch.cat(chunks) for name, chunks in self._chunks.items()}
        return {name: each for name, each in joined.items() if each.shape == self._residual.shape}


class BlockErrorProbe(BlockProbe):
    """Compares a checkpoint's outputs with the source's, in one forward pass."""

    def __init__(self, model: Any, device: Any, ids: list[int], source: bytes) -> None:
        super().__init__(model, device, ids)
        self._source = safetensors.torch.load(source)
        self._errors: dict[str, torch.Tensor] = {}

    def _observe(self, name: str, output: torch.Tensor) -> None:
        if name not in self._source or output.numel() != self._residual.numel():
            return
        whole, share = _over_all_ranks(output)
        exact = self._source[name].to(output.device, torch.float32)
        self._residual += exact
        # The next norm divides by the stream's size, so the error is relative to that.
        error = (whole.reshape(exact.shape) - exact).square().sum(-1)
        relative = (error / self._residual.square().sum(-1).clamp(min=1e-30))[self._is_text]
        self._errors[name] = relative.nan_to_num(_ERROR_OF_NAN, _ERROR_OF_NAN).mean().cpu()
        output.copy_(exact.view(output.shape) * share)

    def _results(self) -> dict[str, torch.Tensor]:
        return self._errors


def _over_all_ranks(output: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Returns a block's whole output, and the share of it that each rank has to hand on.

    Some models add the ranks' parts up only in the next norm, so their blocks return parts.
    """
    parts = tensor_model_parallel_all_gather(output[None].contiguous(), dim=0)
    if torch.allclose(parts[0], parts[-1], rtol=0.02, equal_nan=True):
        return output, 1.0
    return parts.float().sum(0), 1 / len(parts)
