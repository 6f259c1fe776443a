import pytest
import torch

from quantcal_worker.engine.observers import torch_kernels, triton_kernels
from tests.support.kernel_cases import DTYPES, KernelCases, noise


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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 300])
def test_tritons_amax_is_pytorchs_and_keeps_a_nan(dtype, width):
    batches = [noise(n, width + 24, dtype=dtype, device="cpu")[:, 8:-16] for n in (261, 1)]
    batches[0][260, 0] = torch.nan
    expected = torch.cat(batches).float().abs().nan_to_num(torch.inf).amax(0)
    for kernels in (triton_kernels, torch_kernels):
        amax = torch.zeros(width)
        for values in batches:
            kernels.observe_amax(values, amax)
        assert torch.equal(amax, expected)
