"""What verification reads from, and does to, a model inside one of vLLM's workers."""
