"""Rounds each weight to the nearest value, and needs no statistics."""

from typing import ClassVar, Self

import torch

from quantcal_api.schemes import QuantDType
from quantcal_worker.quantization.channel_stats import InputStats
from quantcal_worker.quantization.scaling import nearest


class RoundToNearest:
    VERSION: ClassVar[int] = 1

    @classmethod
    def fit(cls, stats: InputStats | None, device: torch.device) -> Self:
        return cls()

    def round(self, weight: torch.Tensor, scales: torch.Tensor, dtype: QuantDType) -> torch.Tensor:
        return nearest(weight / scales, dtype)
