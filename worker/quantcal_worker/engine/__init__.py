"""Runs stock vLLM, with hooks to calibrate and probes to verify. Only this package imports vLLM.

Start with `replica`, which calibrates, and `eval_engine`, which verifies. Both call the methods
that `extension` adds to vLLM's workers.

`environment.configure` must run before vLLM is imported, so other packages import those two late.
`arguments`, `devices`, `failures`, `preflight`, `trial` and `cuda_toolkit` load without vLLM.
"""
