"""The methods that we add to each of vLLM's workers, and call by name."""

from typing import Any

from quantcal_worker.collect.collector import Collector, kernels_for
from quantcal_worker.engine.patches import Patches
from quantcal_worker.engine.taps import find_taps
from quantcal_worker.statistics import codec


class CalibrationExtension:
    """vLLM makes this a base of its worker class, so `self` is the worker."""

    _collector: Collector
    _patches: Patches

    def attach_taps(self: Any, observe_kv: bool) -> None:
        taps = find_taps(self.get_model(), self.model_config, observe_kv=observe_kv)
        shares = [share for tap in taps for share in tap.shares]
        self._collector = Collector(shares, self.device, kernels_for(self.device))
        self._patches = Patches()
        for tap in taps:
            tap.attach(self._collector, self._patches)

    def detach_taps(self) -> None:
        self._patches.undo()

    def begin_unit(self, histograms: bool) -> None:
        self._collector.begin(histograms=histograms)

    def read_unit(self) -> bytes:
        return codec.encode(self._collector.read())
