"""Writes a quantized checkpoint by streaming the source's tensors. The model is never built."""
