"""Stock vLLM with taps. Every use of vLLM's internals is in this package.

`environment.configure` must run before vLLM is imported, so `arguments` and `environment`
do not import it when they load, and other packages import `replica` late.
"""
