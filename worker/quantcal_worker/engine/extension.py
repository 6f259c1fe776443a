"""The methods that we add to each of vLLM's workers, and call by name."""

import os
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

from quantcal_worker.collect.collector import Collector, kernels_for
from quantcal_worker.engine.failures import note_worker_failures
from quantcal_worker.engine.loader import register_loaders
from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.probes import blocks, outputs, rounding, scales
from quantcal_worker.engine.taps import find_taps
from quantcal_worker.engine.taps.base import Scope
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Statistics
from quantcal_worker.verification.predictions import Role
from quantcal_worker.verification.rounding import Roundings

# Each worker imports this module before it loads the model, and runs nothing else of ours.
note_worker_failures()
register_loaders()
if (ray := sys.modules.get("ray")) and ray.is_initialized():
    # vLLM's own actors are told no address, and across hosts would guess one.
    os.environ.setdefault("VLLM_HOST_IP", ray.util.get_node_ip_address())


class _WorkerBase:
    @cached_property
    def _patches(self) -> Patches:
        return Patches()

    def _models(self: Any) -> Mapping[Role, Any]:
        models: dict[Role, Any] = {"model": self.get_model()}
        if self.speculative_config:
            models["draft"] = self.get_draft_model()
        return models

    def detach(self) -> None:
        self._patches.undo()


class _Calibrating(_WorkerBase):
    _collector: Collector

    def attach_taps(self: Any, observe_kv: bool, observe_channels: bool) -> None:
        place = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()
        scopes = (
            Scope(model, self.model_config, role == "draft", observe_kv, observe_channels, *place)
            for role, model in self._models().items()
        )
        taps = [tap for scope in scopes for tap in find_taps(scope)]
        shares = [share for tap in taps for share in tap.shares]
        self._collector = Collector(shares, self.device, kernels_for(self.device))
        for tap in taps:
            tap.attach(self._collector, self._patches)

    def begin_unit(self, histograms: bool, moments: bool) -> None:
        self._collector.begin(histograms=histograms, moments=moments)

    def read_unit(self, encoded: bool) -> Statistics | bytes:
        statistics = self._collector.read()
        return codec.encode(statistics) if encoded else statistics


class _Verifying(_WorkerBase):
    """A `watch_` method comes before a row is run, and the `read_` method after it."""

    def read_scales(self) -> dict[str, list[float]]:
        return scales.held_by(self._models().values())

    def round_inputs(self, roundings: str) -> list[str]:
        parsed = Roundings.model_validate_json(roundings)
        return rounding.attach(self._models().values(), parsed, self._patches)

    def watch_outputs(self) -> None:
        self._outputs = outputs.Outputs(self._models())

    def read_predictions(self, ids: list[int], source: bytes | None) -> bytes | None:
        return self._outputs.predictions(ids, source)

    def watch_blocks(self: Any, ids: list[int], source: bytes | None) -> None:
        self._blocks = blocks.Blocks(self.get_model(), self.device, ids, source)

    def read_blocks(self) -> bytes | None:
        return self._blocks.finish()


class Extension(_Calibrating, _Verifying):
    """vLLM makes this a base of its worker class, so `self` is the worker."""
