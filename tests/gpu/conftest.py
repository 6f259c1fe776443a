"""The GPU tier: compiled kernels, and vLLM as users run it."""

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("this machine has no GPU")
