"""What the jobs of this tier have in common."""

# A fixed cache skips the profiling, which another engine on the GPU would disturb.
ENGINE = {"device": "cuda", "gpuMemoryUtilization": 0.03, "args": {"kv_cache_memory_bytes": 2**26}}
