import pytest
import torch

from quantcal_worker.engine.observers import triton_kernels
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


@pytest.mark.parametrize(("other_rank", "whole", "share"), [(1.0, 1.0, 1.0), (3.0, 4.0, 0.5)])
def test_a_blocks_output_is_added_up_only_if_the_ranks_hold_parts(
    monkeypatch, other_rank, whole, share
):
    from quantcal_worker.engine.probes import block_errors

    def gather(own, dim):
        return torch.cat([own, own * other_rank], dim)

    monkeypatch.setattr(block_errors, "tensor_model_parallel_all_gather", gather)
    found, handed_on = block_errors._over_all_ranks(torch.ones(2, 3))
    assert (found.tolist(), handed_on) == ([[whole] * 3] * 2, share)
