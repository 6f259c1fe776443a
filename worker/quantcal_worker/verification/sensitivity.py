"""Measures how far noise in each module moves the source's predictions, for the search.

A scheme's own error in one module would drown in that of 16-bit arithmetic, and depends on
statistics that are not merged yet. So the noise is a stronger one, and the same for every scheme.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Final

from quantcal_api.base import ApiModel
from quantcal_worker.common.digests import digest
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.metrics import predictions
from quantcal_worker.model.names import module_key
from quantcal_worker.plan.types import SearchPlan
from quantcal_worker.storage.backend import parallel_map
from quantcal_worker.verification.eval_run import PREDICTING, EvalRun
from quantcal_worker.verification.evaluations.base import SourceMeasurement

if TYPE_CHECKING:
    from quantcal_worker.engine.eval_engine import EvalEngine

_NOISE: Final = 0.3
"""The standard deviation of the noise in each input, as a share of its token's RMS."""
_KL_OF_NAN: Final = 10.0


class _Sensitivity(ApiModel):
    kl: float
    """The KL divergence, divided by the variance of the noise that caused it."""


class Sensitivities(SourceMeasurement):
    def __init__(self, run: EvalRun) -> None:
        super().__init__(run)
        self._clean: list[bytes] = []

    def stored(self) -> dict[str, float]:
        found = parallel_map(lambda file: self.cache.require(file, _Sensitivity).kl, self._files)
        return dict(zip(self._files.values(), found, strict=True))

    def missing_source_files(self) -> dict[str, int]:
        job = self.run.job
        if not job.plan.search or job.search or self.run.mode != PREDICTING:
            return {}
        present, tokens = self.cache.folder.files(), sum(self._planned.lengths)
        return {file: tokens for file in self._files if file not in present}

    def measure_source(self, engine: "EvalEngine", file: str) -> bytes:
        self._clean = self._clean or [engine.predict(row) for row in self._rows]
        compared = []
        with engine.with_noise(module_key(self._files[file]), _NOISE):
            for row, clean in zip(self._rows, self._clean, strict=True):
                pair = (predictions.decode(each) for each in (clean, engine.predict(row, clean)))
                compared.append(predictions.compare(*(each["model"] for each in pair)))
        accuracy = predictions.accuracy(compared)
        kl = accuracy.kl if accuracy else _KL_OF_NAN
        return _Sensitivity(kl=kl / _NOISE**2).model_dump_json().encode()

    @property
    def _planned(self) -> SearchPlan:
        assert self.run.job.plan.search
        return self.run.job.plan.search

    @cached_property
    def _files(self) -> dict[str, str]:
        """The module of each file. Searches for other schemes or limits share these."""
        method, rows = self._planned.method, self._planned.tokens
        return {
            f"sensitivity-{digest(method, rows, m)[:32]}.json": m for m in self._planned.modules
        }

    @cached_property
    def _rows(self) -> list[Sample]:
        return list(map(Sample, self.run.job.work.read_rows(self._planned)))
