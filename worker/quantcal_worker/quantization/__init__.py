"""Decides how each module is quantized, and does the arithmetic. It writes nothing.

`build` makes the `plan` from the source's headers, before any GPU is held, and `prepare` stores it.
`layout` says which tensors and files follow from a plan, by its format in `formats`. The weights
get their scales from `scaling`, and their values from one of the `algorithms`.
"""
