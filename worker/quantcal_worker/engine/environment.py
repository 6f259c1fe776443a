"""Sets the environment variables that vLLM reads when it is imported."""

import logging
import os

from quantcal_api.locations import NO_TELEMETRY, NODE_IP_VARIABLE
from quantcal_worker.plan.types import Device

DEVICE_VARIABLE = "QUANTCAL_DEVICE"

_PLUGIN = "quantcal_cpu"
"""The entry point that vLLM must load on either device, whichever others the user allows."""

_REQUIRED = {
    # The scheduler runs in our process, so a batch holds exactly the samples that we add.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # A sample of the model's full length needs room for one more token, which is never run.
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    # A process with storage threads must not fork.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # In this mode block-FP8 weights are rounded again, and the experts' rows are reordered.
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
    # FlashInfer's all-reduce has no fixed order of summation, so its results do not repeat.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    # Otherwise each rank of DeepSeek-V3.2 would show some modules only its share of the tokens.
    "VLLM_RESIDUAL_SP_MIN_TOKENS": "0",
}

_PREFERRED = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    # The sampled token is thrown away, and this sampler would be compiled at first use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # The warm-up compiles a kernel for every size of batch, for minutes. A job meets few of them.
    "VLLM_DEEP_GEMM_WARMUP": "skip",
}

_ON_A_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    # vLLM's model runner prepares its inputs with Triton kernels, even on a CPU.
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def variables(device: Device) -> dict[str, str]:
    """Returns the variables that every process of a replica needs, on any node."""
    preferences = {name: os.environ.get(name, value) for name, value in _PREFERRED.items()}
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        preferences["VLLM_PLUGINS"] = ",".join(sorted({*allowed.split(","), _PLUGIN}))
    on_device = _ON_A_CPU if device == "cpu" else {}
    return NO_TELEMETRY | _REQUIRED | preferences | on_device | {DEVICE_VARIABLE: device}


def configure(device: Device) -> None:
    os.environ.update(variables(device))
    # Without this, vLLM opens a socket toward a public address to learn its own.
    os.environ.setdefault("VLLM_HOST_IP", os.environ.get(NODE_IP_VARIABLE, "127.0.0.1"))
    # vLLM logs a little while it is imported, before it has applied the level itself.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
