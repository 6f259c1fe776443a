"""Reduces activations where they are. Nothing here knows vLLM, and only a read waits for the device.

`torch_kernels` and `triton_kernels` have the same functions, and a test holds them equal. Each
updates accumulators in place: `bounds` holds a (low, high) pair for each slot, and a NaN
counts as +inf, so that it cannot be lost.
"""
