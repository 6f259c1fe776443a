"""Inspects this machine's GPUs and NVIDIA driver, and refuses those that cannot run the job.

torch is slow to import, so only the functions that need it import it.
"""

import ctypes
import os
from pathlib import Path
from typing import Final, Literal

from quantcal_api.outcome import Cause
from quantcal_api.spec import Parallelism
from quantcal_worker.common.errors import StageError
from quantcal_worker.plan.types import Device

_FIRST_DRIVER: Final = {12: 525, 13: 580}
"""The oldest driver branch for each major release of CUDA. It runs every minor release too."""
_KERNEL_MODULE_VERSION: Final = Path("/sys/module/nvidia/version")


def has_usable_gpu() -> bool:
    return count_gpus() > 0 and not why_too_old()


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def gpu_memory_here() -> str:
    """Returns the first GPU's memory as a Kubernetes quantity, such as 81559Mi."""
    import torch

    return f"{torch.cuda.get_device_properties(0).total_memory // 2**20}Mi"


def gpu_capability_here() -> int:
    """Returns the first GPU's compute capability, such as 90 for an H100."""
    import torch

    major, minor = torch.cuda.get_device_capability(0)
    return 10 * major + minor


def resolve_device(asked: Device | Literal["auto"]) -> Device:
    if asked != "auto":
        return asked
    return "cuda" if count_gpus() else "cpu"


def check_driver_here(asked: Device | Literal["auto"]) -> None:
    """Refuses GPUs that torch can count but not use. A machine that shows none passes."""
    if asked != "cpu" and (why := why_too_old()) and count_gpus():
        raise StageError(
            Cause.CUDA_UNAVAILABLE,
            f"{why}. Upgrade the driver, or select other nodes in `pods`. To use the CPU instead, "
            "set engine.device to cpu",
        )


def check_gpus_here(device: Device, parallelism: Parallelism) -> None:
    check_driver_here(device)
    replicas, width = parallelism.data_parallel, parallelism.tensor_parallel
    if device == "cuda" and replicas * width > (gpus := count_gpus()):
        raise StageError(
            Cause.INVALID_PARALLELISM,
            f"DP={replicas} x TP={width} needs {replicas * width} GPUs, but {gpus} are here",
        )


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA release that the driver supports, or None if there is no driver.

    The answer comes from the libcuda that this process loads, so forward-compatibility libraries
    count.
    """
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)):  # A toolkit's stub gives an error.
        return None
    return version.value // 1000, version.value % 1000 // 10


def why_too_old() -> str | None:
    """Explains why the driver is too old for torch's CUDA release, or returns None if it is not."""
    # With this variable, vLLM gives its own processes a newer libcuda than ours.
    if os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true"):
        return None
    if not (found := driver_cuda_version()):
        return None
    import torch

    major = int((torch.version.cuda or "0").partition(".")[0])
    if found[0] >= major:
        return None
    name = "the NVIDIA driver"
    if _KERNEL_MODULE_VERSION.exists():
        name = f"NVIDIA driver {_KERNEL_MODULE_VERSION.read_text().strip()}"
    needed = f"a driver for CUDA {major}"
    if major in _FIRST_DRIVER:
        needed = f"driver {_FIRST_DRIVER[major]} or newer"
    return (
        f"{name} supports CUDA {found[0]}.{found[1]}, but torch is built for CUDA "
        f"{torch.version.cuda}, which needs {needed}"
    )


def require_driver() -> None:
    """Refuses a node that is about to run vLLM on a GPU and has no driver, or too old a one."""
    if not driver_cuda_version():
        raise StageError(
            Cause.CUDA_UNAVAILABLE,
            "the NVIDIA driver's libcuda.so.1 cannot be loaded. Install the driver, or in `pods` "
            "select nodes or a runtime class that provide it",
        )
    if why := why_too_old():
        raise StageError(
            Cause.CUDA_UNAVAILABLE, f"{why}. Upgrade the driver, or select other nodes in `pods`"
        )
