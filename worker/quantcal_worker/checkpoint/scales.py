"""Activation and KV scales, read from the JSON artifacts. There are no default scales."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import torch

from quantcal_api.outcome import Cause
from quantcal_worker import fp8
from quantcal_worker.errors import StageError
from quantcal_worker.statistics import names
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.storage import Folder


@dataclass(frozen=True)
class Scales:
    ranges: dict[str, Any]
    tuned: dict[str, float]

    @classmethod
    def load(cls, folder: Folder) -> Self:
        listed = Manifest.model_validate_json(folder.read(names.MANIFEST)).files
        present = folder.files()

        def read(file: str) -> dict[str, Any]:
            content = folder.read(file) if file in present else b""
            if hashlib.sha256(content).hexdigest() != listed[file]:
                raise StageError(
                    Cause.COUNT_MISMATCH,
                    f"{folder.uri}/{file} is missing or was edited: delete {names.MANIFEST} "
                    "and run the job again to restore it",
                )
            return {names.module_key(key): value for key, value in json.loads(content).items()}

        def union(*files: str) -> dict[str, Any]:
            return dict(item for file in files if file in listed for item in read(file).items())

        return cls(union(*names.RANGES), union(names.TUNED_SCALES, names.TUNED_SCALES_PER_HEAD))

    def of_input(self, module: str) -> torch.Tensor:
        seen = self._range(module)
        return fp8.scale_for(max(-seen["min"], seen["max"])).reshape(1)

    def of_cache(self, attention: str, side: str, dtype: torch.dtype) -> torch.Tensor:
        """[1], or [heads, 1, 1] if the ranges are per head. A searched scale wins.

        vLLM rounds a KV scale to the model's type as it loads it. So the scale is rounded here,
        upward, where it cannot clip the largest value, and is then served as it is written.
        """
        exact = self._exact_cache_scales(names.cache_key(f"{attention}.attn", side))
        nearest = exact.to(dtype)
        above = nearest.nextafter(torch.full_like(nearest, torch.inf))
        return torch.where(nearest.float() < exact, above, nearest).float()

    def _exact_cache_scales(self, key: str) -> torch.Tensor:
        seen = self._range(key)
        if not isinstance(seen["min"], list):
            return self._cache_scale(key, None, seen["min"], seen["max"]).reshape(1)
        heads = enumerate(zip(seen["min"], seen["max"], strict=True))
        scales = [self._cache_scale(key, head, low, high) for head, (low, high) in heads]
        return torch.stack(scales).reshape(-1, 1, 1)

    def _cache_scale(self, key: str, head: int | None, low: float, high: float) -> torch.Tensor:
        if tuned := self.tuned.get(names.tuned_scale_key(key, head)):
            return torch.tensor(tuned, dtype=torch.float32)
        return fp8.scale_for(max(-low, high))

    def _range(self, key: str) -> Any:
        if key not in self.ranges:
            raise StageError(Cause.COUNT_MISMATCH, f"the artifacts hold no range for {key}")
        return self.ranges[key]
