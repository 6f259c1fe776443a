"""Stock vLLM with taps. Every use of vLLM's internals is in this package.

`environment.configure` must run before vLLM is imported, so other packages import `replica`
late. `arguments`, `environment` and `preflight` load without vLLM.
"""
