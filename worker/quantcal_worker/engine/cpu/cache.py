"""Counts the KV cache's blocks once vLLM has grouped the layers. `cpu_cache` asks for this.

Each group takes its own blocks from one pool. A hybrid model has several groups, whose number and
block sizes are known only after the model has loaded.
"""

from typing import Any

from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder

from quantcal_worker.engine.cpu_cache import CACHED_TOKENS


class FittedCacheBuilder(DefaultKVCacheConfigBuilder):
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        groups: list[Any] = super().get_kv_cache_groups(vllm_config, layer_configs)
        cache, tokens = vllm_config.cache_config, vllm_config.additional_config.get(CACHED_TOKENS)
        if tokens is not None and cache.num_gpu_blocks_override is None:
            needed = sum(_blocks(group, tokens, vllm_config) for group in groups)
            cache.num_gpu_blocks_override = needed + 1  # vLLM keeps one block as a placeholder.
        return groups


def _blocks(group: Any, tokens: int, vllm_config: Any) -> int:
    sequences = vllm_config.scheduler_config.max_num_seqs
    # A sequence may leave a block partly empty, and each of its draft tokens may take another.
    spare = sequences * (1 + vllm_config.num_lookahead_tokens)
    # A recurrent state or a sliding window does not grow with the sequence.
    most = sequences * group.max_allocated_blocks_per_request(vllm_config)
    return int(min(tokens // group.block_size + 1 + spare, most))
