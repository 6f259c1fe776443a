"""Holds the Triton kernels equal to PyTorch's: interpreted on a CPU, and compiled on a GPU."""

import pytest
import torch

from quantcal_api.schemes import QuantDType
from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.quantization import scale_search, triton_rounding
from quantcal_worker.quantization.algorithms import gptq

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def noise(*shape, dtype, device):
    """Spread over many binades, with zeros, so that values fall on both sides of the window."""
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randn(shape, generator=generator)
    values *= 10.0 ** torch.randint(-9, 3, shape, generator=generator)
    return values.masked_fill(torch.rand(shape, generator=generator) < 0.02, 0).to(device, dtype)


def empty_bounds(slots, device):
    return torch.tensor([[torch.inf, -torch.inf]], device=device).repeat(slots, 1)


class KernelCases:
    """A subclass supplies the fixtures `kernels`, `device` and `tokens`."""

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("width", [1, 96, 576, 4096])
    def test_rows_agree(self, kernels, device, tokens, dtype, width):
        # A slice of wider rows, as a fused projection's output is.
        batches = [noise(n, width + 24, dtype=dtype, device=device)[:, 8:-16] for n in (tokens, 1)]
        ours, expected = empty_bounds(1, device), empty_bounds(1, device)
        for values in batches:
            kernels.observe_rows(values, ours)
            torch_kernels.observe_rows(values, expected)
        assert torch.equal(ours, expected)

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("width", "sign"), [(1, 1), (300, 0), (300, 1), (300, -1), (512, 0)])
    def test_one_read_gives_the_range_and_each_channels_amax(
        self, kernels, device, tokens, dtype, width, sign
    ):
        """Values of one sign would show a zero that was read from beyond the tensor."""
        wider = [noise(n, width + 24, dtype=dtype, device=device) for n in (tokens, 1)]
        batches = [(sign * (each.abs() + 1) if sign else each)[:, 8:-16] for each in wider]
        whole = torch.cat(batches).float()
        for module in (kernels, torch_kernels):
            bounds, (amax, held) = empty_bounds(1, device), torch.zeros(2, width, device=device)
            for values in batches:
                module.observe_channels(values, bounds, amax)
            extremes = torch.cat([module.row_extremes(values, held) for values in batches])
            assert bounds.tolist() == [[whole.min(), whole.max()]]
            assert amax.tolist() == held.tolist() == whole.abs().amax(0).tolist()
            assert torch.equal(*(torch.stack(each.aminmax(dim=1)) for each in (extremes, whole)))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("heads", "width"), [(1, 576), (3, 32), (2, 80), (2, 128)])
    @pytest.mark.parametrize("counted", [True, False])
    def test_heads_agree(self, kernels, device, tokens, dtype, heads, width, counted):
        results = []
        for module in (kernels, torch_kernels):
            bounds = empty_bounds(heads, device)
            histogram = torch.zeros(heads, 65536, dtype=torch.int32, device=device)
            for count in (tokens, 1):
                values = noise(count, heads + 2, width, dtype=dtype, device=device)[:, 1:-1]
                module.observe_heads(values, bounds, histogram if counted else None)
            results.append((bounds, histogram))
        assert torch.equal(results[0][0], results[1][0])
        assert torch.equal(results[0][1], results[1][1])
        assert results[0][1].sum() == ((tokens + 1) * heads * width if counted else 0)

    @pytest.mark.parametrize(("width", "top_k"), [(2, 8), (96, 1), (600, 6), (1536, 1)])
    def test_routed_rows_agree(self, kernels, device, tokens, width, top_k):
        values = noise(tokens, width, dtype=torch.bfloat16, device=device)
        # Expert 9 is never chosen. Two rows are padding or another rank's, and must leave no trace.
        ids = torch.randint(-1, 9, (tokens, top_k), generator=torch.Generator().manual_seed(0))
        ids[:2], values[0], values[1] = -1, 1e30, torch.nan
        results = []
        for module in (kernels, torch_kernels):
            # As they come, and as the stand-ins for a tensor that several sites take.
            for rows in (values, module.row_extremes(values)):
                bounds = empty_bounds(10, device)
                counts = torch.zeros(10, dtype=torch.int32, device=device)
                module.observe_routed(rows, ids.to(device, torch.int32), bounds, counts)
                results.append((bounds.tolist(), counts.tolist()))
        chosen = [values.cpu()[(ids == expert).any(1)] for expert in range(9)]
        bounds = [[float(rows.min()), float(rows.max())] for rows in chosen]
        counts = [int((ids == expert).sum()) for expert in range(10)]
        assert results == [([*bounds, [torch.inf, -torch.inf]], counts)] * 4

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("width", [96, 300])
    def test_squares_are_summed_by_expert(self, kernels, device, tokens, dtype, width):
        values = noise(tokens, width + 24, dtype=dtype, device=device)[:, 8:-16]
        # Expert 2 is never chosen.
        ids = torch.tensor([0, 3, -1, 0, 1], device=device).repeat(tokens)[:tokens, None].int()
        values[ids[:, 0] < 0] = torch.nan
        sums = [values[ids[:, 0] == expert].double().square().sum(0) for expert in range(4)]
        for module in (kernels, torch_kernels):
            squares = torch.zeros(4, width, device=device)
            for _ in range(2):
                module.add_squares(values, ids, squares)
            torch.testing.assert_close(squares.double(), 2 * torch.stack(sums), rtol=1e-4, atol=0)

    @pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
    def test_one_value_that_is_not_finite_stays_visible(self, kernels, device, tokens, poison):
        clean = noise(tokens, 2, 64, dtype=torch.bfloat16, device=device)
        poisoned = clean.clone()
        poisoned[tokens // 2, 1, 7] = poison
        for module in (kernels, torch_kernels):
            ranges, heads = empty_bounds(4, device), empty_bounds(2, device)
            amax = torch.zeros(2, 128, device=device)
            for values in (clean, poisoned, clean):
                rows = values.flatten(1)
                module.observe_rows(rows, ranges[0:1])
                module.observe_channels(rows, ranges[1:2], amax[0])
                module.observe_rows(module.row_extremes(rows), ranges[2:3])
                module.observe_rows(module.row_extremes(rows, amax[1]), ranges[3:4])
                module.observe_heads(values, heads, None)
            assert not ranges.isfinite().all(1).any()
            assert (~amax.isfinite()).nonzero().tolist() == [[0, 64 + 7], [1, 64 + 7]]
            assert heads.isfinite().all(1).tolist() == [True, False]

    @pytest.mark.parametrize("dtype", list(QuantDType))
    @pytest.mark.parametrize("scale_shape", [(1, 1, 1), (1, 1, 37), (2, 24, 37)])
    def test_error_feedback_agrees(self, device, dtype, scale_shape):
        """The numbers have few bits, so that no sum is rounded, and many fall on ties."""
        generator = torch.Generator().manual_seed(0)

        def draw(low, high, *shape):
            return torch.randint(low, high, shape, generator=generator).float()

        work = draw(-40, 40, 2, 24, 37) * 2 ** draw(-10, 5, 2, 1, 37)
        scales, shares = 2 ** draw(-1, 2, *scale_shape), draw(-2, 3, 2, 24, 24) / 4
        work[1, 5, 3] = torch.nan
        on_device = (each.to(device) for each in (work, scales, shares))
        ours = triton_rounding.take_turns(*on_device, dtype).cpu()
        expected = gptq.take_turns(work, scales, shares, dtype)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize(
        ("dtype", "width", "has_blocks"),
        [
            (QuantDType.INT4, 64, False),
            (QuantDType.INT4, 300, False),
            (QuantDType.FP4, 16, False),
            (QuantDType.FP4, 16, True),
            (QuantDType.FP4, 32, True),
        ],
    )
    def test_the_errors_of_scales_agree(self, device, dtype, width, has_blocks):
        torch.manual_seed(0)
        tiles, inputs = torch.randn(37, 3, width), torch.randn(3, 50, width)
        candidates = (0.1 + torch.rand(2, 37, 3)) * torch.tensor([1, -1])[:, None, None]
        hessian = inputs.mT @ inputs if has_blocks else inputs.square().sum(1).flatten()
        on_device = (each.to(device) for each in (tiles, candidates, hessian))
        ours = triton_rounding.tile_errors(*on_device, dtype).cpu()
        expected = scale_search.tile_errors(tiles, candidates, hessian, dtype)
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=0)
