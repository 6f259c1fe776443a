"""Sizes the KV cache on a CPU, where by default vLLM takes most of the machine's memory."""

from typing import Any


def cpu_cache(tokens: int, sequences: int) -> dict[str, Any]:
    """Returns the engine arguments for a cache that just holds `tokens`, over all sequences."""
    return {
        "block_size": 32,
        # Otherwise each kind of layer, such as those with a sliding window, needs as many blocks.
        "disable_hybrid_kv_cache_manager": True,
        # MLA halves the block size. Each sequence may also leave a block partly empty.
        "num_gpu_blocks_override": tokens // 16 + sequences + 2,
        # Any size here skips the profiling pass. The number of blocks then overrides it.
        "kv_cache_memory_bytes": 2**26,
    }
