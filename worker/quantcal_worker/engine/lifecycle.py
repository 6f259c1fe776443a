"""Starts and stops vLLM."""

from typing import Any

from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

from quantcal_worker.engine.arguments import Arguments


def inspect_models_in_process() -> None:
    """Spares a new machine a second import of vLLM, which would be most of a small model's start.

    vLLM inspects a model's class in another process, only to keep CUDA out of one that may fork.
    Ours spawn.
    """
    registry._run_in_subprocess = lambda inspect: inspect()


def start(arguments: Arguments) -> LLM:
    cleanup_dist_env_and_memory()  # An earlier engine may have failed to start.
    inspect_models_in_process()
    return LLM(**arguments)


def shut_down(llm: Any) -> None:
    """Stops an engine, so that the next one in this process finds the device free."""
    engine = llm.llm_engine
    if engine.vllm_config.parallel_config.distributed_executor_backend == "uni":
        # Some patched objects outlive the engine, and would keep its weights in memory.
        llm.collective_rpc("detach")
    engine.engine_core.shutdown()
