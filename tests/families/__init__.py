"""Whole runs of every modern family, in real vLLM on the CPU."""

import tests.engine  # noqa: F401 - it sets vLLM up for a CPU
