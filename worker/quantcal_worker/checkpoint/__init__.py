"""Writes the checkpoint that the quantization plan describes. The model is never built.

`writer` streams each file, with tensors that `conversion` makes from the source's, a layer at a
time. `model_folder` stores them and records their hashes.
"""
