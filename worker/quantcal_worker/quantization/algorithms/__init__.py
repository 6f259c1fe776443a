"""The ways to round a weight under given scales, one file each. `base` has their protocol."""

from typing import Final

from quantcal_worker.quantization.algorithms.base import WeightAlgorithm
from quantcal_worker.quantization.algorithms.gptq import BlockGptq
from quantcal_worker.quantization.algorithms.rtn import RoundToNearest

ALGORITHMS: Final[dict[str, type[WeightAlgorithm]]] = {"rtn": RoundToNearest, "gptq": BlockGptq}
