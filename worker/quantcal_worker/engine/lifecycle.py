"""Starts and stops vLLM."""

from typing import Any

from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

from quantcal_worker.engine.arguments import Arguments


def start(arguments: Arguments) -> LLM:
    cleanup_dist_env_and_memory()  # An earlier engine may have failed to start.
    return LLM(**arguments)


def shut_down(llm: Any) -> None:
    """Stops an engine, so that the next one in this process finds the device free."""
    engine = llm.llm_engine
    if engine.vllm_config.parallel_config.distributed_executor_backend == "uni":
        # Some patched objects outlive the engine, and would keep its weights in memory.
        llm.collective_rpc("detach")
    engine.engine_core.shutdown()
