"""Reduces activations to statistics on the device that holds them. Start with `activations`.

`torch_kernels` and `triton_kernels` have the same functions, and a test holds them equal. Each
updates accumulators in place: `bounds` holds a (low, high) pair for each slot, and `amax` the
largest magnitude of each column. A NaN counts as +inf, so that it cannot be lost.
"""
