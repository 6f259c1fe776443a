import pytest

from quantcal_worker.collect import triton_kernels
from tests.support.kernel_cases import KernelCases


class TestInterpretedTriton(KernelCases):
    @pytest.fixture
    def kernels(self):
        return triton_kernels

    @pytest.fixture
    def device(self):
        return "cpu"

    @pytest.fixture
    def tokens(self):
        return 261
