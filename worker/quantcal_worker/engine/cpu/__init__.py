"""This vLLM platform plugin lets vLLM's CUDA wheel run on a CPU. Start with `platform`.

The engine, the scheduler, the loaders and the models stay vLLM's own. Only the compiled CPU
kernels, which that wheel lacks, are replaced with PyTorch.
"""

import os
import sys

from quantcal_worker.engine.cuda_toolkit import hide_unusable_kernels
from quantcal_worker.engine.environment import DEVICE_VARIABLE


def register() -> str | None:
    """vLLM calls this in every process. It acts only where a job has chosen a device.

    No other code of ours runs in vLLM's workers before they import their kernels, so it prepares
    those on a GPU too.
    """
    if os.environ.get(DEVICE_VARIABLE) == "cuda":
        hide_unusable_kernels()
    if os.environ.get(DEVICE_VARIABLE) == "cpu":
        # vLLM would prefer these to ours, though their operators are missing.
        os.environ["VLLM_DISABLED_KERNELS"] = "CPUInt8ScaledMMLinearKernel,CPUWNA16LinearKernel"
        # vLLM imports these GPU kernels whenever it finds them, which takes seconds.
        sys.modules["b12x"] = None  # type: ignore[assignment]
        return "quantcal_worker.engine.cpu.platform.TorchCpuPlatform"
    return None
