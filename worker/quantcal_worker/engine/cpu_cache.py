"""Asks for a small KV cache on a CPU, where by default vLLM takes most of the machine's memory."""

from typing import Any

CACHED_TOKENS = "quantcal_cached_tokens"
"""The key in vLLM's `additional_config` from which `cpu.cache` works out the number of blocks."""


def cpu_cache(tokens: int, sequences: int) -> dict[str, Any]:
    """Returns the engine arguments for a cache that just holds `tokens`, over all `sequences`."""
    return {
        "block_size": 32,
        "max_num_seqs": sequences,
        "additional_config": {CACHED_TOKENS: tokens},
        # Any size here skips the profiling pass. The number of blocks then overrides it.
        "kv_cache_memory_bytes": 2**26,
    }
