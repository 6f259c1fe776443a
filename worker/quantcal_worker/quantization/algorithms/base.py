"""The protocol of a weight algorithm."""

from typing import ClassVar, Protocol

import torch

from quantcal_api.schemes import QuantDType
from quantcal_worker.quantization.channel_stats import InputStats


class WeightAlgorithm(Protocol):
    VERSION: ClassVar[int]
    """Raise it when the algorithm gives other values, so that no checkpoint mixes the two."""

    @classmethod
    def fit(cls, stats: InputStats | None, device: torch.device) -> "WeightAlgorithm":
        """Prepares to round every weight that reads the input with these statistics."""

    def round(self, weight: torch.Tensor, scales: torch.Tensor, dtype: QuantDType) -> torch.Tensor:
        """Returns the values to store for some rows, as float32. `scales` broadcasts to them.

        Several threads call this at once, each with other rows.
        """
