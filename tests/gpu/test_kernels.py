import pytest

from quantcal_worker.engine.observers import triton_kernels
from tests.support.kernel_cases import KernelCases


class TestCompiledTriton(KernelCases):
    @pytest.fixture
    def kernels(self):
        return triton_kernels

    @pytest.fixture
    def device(self):
        return "cuda"

    @pytest.fixture
    def tokens(self):
        return 5003
