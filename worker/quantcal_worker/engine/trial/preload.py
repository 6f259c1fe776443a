"""Importing this turns a process into one for trials, and imports vLLM for a CPU."""

import os
import sys

from quantcal_worker.engine import environment

environment.configure("cpu")
# A trial returns its errors. vLLM would also log them, into the output of `quantcal plan`.
os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

from quantcal_worker.engine.trial import meta_model as meta_model  # noqa: E402
