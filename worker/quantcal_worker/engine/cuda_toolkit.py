"""Keeps vLLM from choosing kernels that this machine cannot compile.

FlashInfer and DeepGEMM build their kernels with nvcc at first use. vLLM looks for nvcc before it
chooses DeepGEMM, but it takes FlashInfer's attention and all-reduce whenever they can be imported.
Its other kernels are precompiled, or are built by compilers that come in wheels.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import ModelConfig

_OLDEST_NVCC: Final = (12, 9)
"""The oldest release that FlashInfer and DeepGEMM support."""

HOW_TO_INSTALL: Final = (
    f"Install CUDA toolkit {_OLDEST_NVCC[0]}.{_OLDEST_NVCC[1]} or newer, g++ and ninja, and set "
    "CUDA_HOME. In a cluster, name an image that has them in pods.image"
)


def has_toolkit() -> bool:
    """Looks for nvcc where FlashInfer and DeepGEMM do, and for the C++ compiler that it calls."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if not home:
        on_path = shutil.which("nvcc")
        home = str(Path(on_path).parent.parent) if on_path else "/usr/local/cuda"
    nvcc = shutil.which(Path(home, "bin", "nvcc"))
    if not nvcc or not shutil.which(os.environ.get("CXX", "c++")):
        return False
    said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+)\.(\d+)", said)
    return release is not None and (int(release[1]), int(release[2])) >= _OLDEST_NVCC


def can_run_flashinfer() -> bool:
    """Returns whether FlashInfer's kernels are installed precompiled, or can be compiled here.

    `vllm download-kernels` installs the two packages that hold them precompiled.
    """
    if find_spec("flashinfer_cubin") and find_spec("flashinfer_jit_cache"):
        return True
    return bool(find_spec("flashinfer") and shutil.which("ninja")) and has_toolkit()


def hide_unusable_kernels() -> None:
    """Makes the import of unusable kernels fail, so that vLLM goes on to its next choice."""
    # FlashInfer's all-reduce has no fixed order of summation, so its results do not repeat. Some
    # models call it directly, whatever VLLM_ALLREDUCE_USE_FLASHINFER says.
    hidden = ["flashinfer.comm"]
    if not can_run_flashinfer():
        hidden.append("flashinfer")
    for name in hidden:
        sys.modules[name] = None  # type: ignore[assignment]


def check_toolkit(config: ModelConfig) -> None:
    """Refuses a model whose only kernels are compiled at first use, if there is no toolkit."""
    is_sparse = config.number("index_topk") or config.text.get("dsa_config")
    if is_sparse and not has_toolkit():
        raise StageError(
            Cause.CUDA_UNAVAILABLE,
            "the model has sparse attention, whose kernels vLLM compiles with nvcc, and this "
            f"machine has no usable CUDA toolkit. {HOW_TO_INSTALL}",
        )
