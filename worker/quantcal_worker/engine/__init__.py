"""Stock vLLM, with taps to calibrate and probes to verify. Only this package knows its internals.

`environment.configure` must run before vLLM is imported, so other packages import `replica`
and `served` late. The arguments, `devices`, `failures` and `preflight` load without vLLM.
"""
