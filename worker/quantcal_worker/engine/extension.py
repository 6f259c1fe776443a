"""Adds methods to each of vLLM's workers. The engines call them by name, with `collective_rpc`."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from quantcal_worker.engine.failures import note_worker_failures
from quantcal_worker.engine.hooks import find_hooks
from quantcal_worker.engine.hooks.base import HookContext
from quantcal_worker.engine.loader import register_loaders
from quantcal_worker.engine.observers.activations import ActivationObserver, kernels_for
from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.probes import block_errors, fake_quant, noise, outputs, scales
from quantcal_worker.metrics.predictions import Predictor
from quantcal_worker.quantization.fake_quant import FakeQuantRules
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Statistics

# Each worker imports this module before it loads the model, and runs nothing else of ours.
note_worker_failures()
register_loaders()
if (ray := sys.modules.get("ray")) and ray.is_initialized():
    # vLLM's own actors are told no address, and across hosts would guess one.
    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())


class Extension:
    """vLLM makes this a base of its worker class, so `self` is the worker."""

    _observer: ActivationObserver
    _blocks: block_errors.BlockProbe

    @cached_property
    def _patches(self) -> Patches:
        return Patches()

    def _models(self: Any) -> Mapping[Predictor, Any]:
        models: dict[Predictor, Any] = {"model": self.get_model()}
        if self.speculative_config:
            models["draft"] = self.get_draft_model()
        return models

    def detach(self) -> None:
        self._patches.undo()

    def attach_hooks(self: Any, observe_kv: bool, observe_channels: bool) -> None:
        tp = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        config, hooks = self.model_config, []
        for name, model in self._models().items():
            context = HookContext(model, config, name == "draft", observe_kv, observe_channels, *tp)
            hooks += find_hooks(context)
        shards = [shard for hook in hooks for shard in hook.shards]
        self._observer = ActivationObserver(shards, self.device, kernels_for(self.device))
        for hook in hooks:
            hook.attach(self._observer, self._patches)

    def begin_unit(self, histograms: bool, hessian: bool, start: int, stride: int) -> None:
        self._observer.begin(histograms=histograms, hessian=hessian, start=start, stride=stride)

    def read_unit(self, encoded: bool) -> Callable[[], Statistics] | bytes:
        read = self._observer.end()
        return codec.encode(read()) if encoded else read

    # The rest serve verification. It calls a `watch_` method before a row, and `read_` after it.

    def read_scales(self) -> dict[str, list[float]]:
        return scales.held_by(self._models().values())

    def round_inputs(self, rules: str) -> list[str]:
        parsed = FakeQuantRules.model_validate_json(rules)
        return fake_quant.attach(self._models().values(), parsed, self._patches)

    def add_noise(self: Any, module: str, size: float) -> bool:
        return noise.attach(self.get_model(), module, size, self._patches)

    def watch_outputs(self) -> None:
        self._outputs = outputs.OutputProbe(self._models())

    def read_predictions(self, ids: list[int], source: bytes | None) -> bytes | None:
        return self._outputs.predictions(ids, source)

    def watch_blocks(self: Any, ids: list[int], source: bytes | None) -> None:
        if source:
            self._blocks = block_errors.BlockErrorProbe(self.get_model(), self.device, ids, source)
        else:
            self._blocks = block_errors.BlockOutputProbe(self.get_model(), self.device, ids)

    def read_blocks(self) -> bytes | None:
        return self._blocks.finish()
