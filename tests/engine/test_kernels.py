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


@pytest.mark.parametrize(("other_rank", "whole", "share"), [(1.0, 1.0, 1.0), (3.0, 4.0, 0.5)])
def test_a_blocks_output_is_added_up_only_if_the_ranks_hold_parts(
    monkeypatch, other_rank, whole, share
):
    from quantcal_worker.engine.probes import sensitivity

    def gather(own, dim):
        return torch.cat([own, own * other_rank], dim)

    monkeypatch.setattr(sensitivity, "tensor_model_parallel_all_gather", gather)
    found, handed_on = sensitivity._over_all_ranks(torch.ones(2, 3))
    assert (found.tolist(), handed_on) == ([[whole] * 3] * 2, share)
