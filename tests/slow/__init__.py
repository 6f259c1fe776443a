"""The slow tier repeats checks of the engine tier, with more processes that each run real vLLM."""

import tests.engine  # noqa: F401 - It sets the environment that vLLM reads when it is imported.
