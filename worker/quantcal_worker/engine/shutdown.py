"""Stops an engine so that the next one in this process finds the device free."""

from typing import Any


def shut_down(llm: Any) -> None:
    engine = llm.llm_engine
    if engine.vllm_config.parallel_config.distributed_executor_backend == "uni":
        # Some of what was patched outlives the engine, and would keep its weights alive.
        llm.collective_rpc("detach")
    engine.engine_core.shutdown()
