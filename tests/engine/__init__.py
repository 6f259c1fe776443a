"""The engine tier: real vLLM on the CPU, and real Ray."""

from quantcal_worker.engine import environment

# Before anything imports Triton, as transformers does.
environment.configure("cpu")
