import pytest
import torch

from quantcal_api.schemes import PRESETS, QuantDType
from quantcal_worker.quantization import scaling
from quantcal_worker.quantization.scale_search import diagonal_blocks, search_scales


def allowed_for(scheme, weight):
    args = PRESETS[scheme].scheme.weights
    args = args.replace(group_size=args.group_size or 32)
    return scaling.WeightScales(args, torch.bfloat16, float(weight.abs().max()))


def output_error(weight, scales, allowed, inputs):
    spread = scaling.expand(scales, allowed.args, *weight.shape)
    misses = scaling.nearest(weight / spread, allowed.args.dtype) * spread - weight
    return float((inputs @ misses.T).square().sum())


def test_fp4_rounds_ties_to_even_and_clips():
    values = torch.tensor([0.25, 0.3, 0.75, 1.25, 1.75, 2.5, 3.5, 4.9, 5, 5.1, 99])
    expected = torch.tensor([0, 0.5, 1, 1, 2, 2, 4, 4, 4, 6, 6])
    for sign in (1, -1):
        assert torch.equal(scaling.nearest(sign * values, QuantDType.FP4), sign * expected)


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e4])
def test_every_searched_scale_can_be_stored_as_it_is(size):
    torch.manual_seed(0)
    weight = size * torch.randn(64, 128) * 10.0 ** torch.randint(-6, 1, (64, 1))
    allowed = allowed_for("nvfp4", weight)
    stored = search_scales(weight, allowed, torch.ones(128)) / allowed.global_scale
    assert torch.equal(stored.to(torch.float8_e4m3fn).float(), stored)
    assert stored.min() >= 2**-6
    exponents = search_scales(weight, allowed_for("mxfp4", weight), torch.ones(128)).log2()
    assert torch.equal(exponents.round(), exponents)


def test_a_groups_hessian_chooses_better_fp4_scales_than_its_diagonal():
    torch.manual_seed(0)
    weight, inputs = torch.randn(256, 64), torch.randn(4000, 64) + 2 * torch.randn(4000, 1)
    hessian, allowed = inputs.T @ inputs, allowed_for("nvfp4", weight)
    blocks = diagonal_blocks(hessian[None], 16)
    assert torch.equal(blocks[2], hessian[32:48, 32:48])
    found = [search_scales(weight, allowed, known) for known in (blocks, hessian.diag())]
    errors = [output_error(weight, s, allowed, inputs) for s in (*found, allowed.minmax(weight))]
    assert errors[0] < 0.5 * errors[1] < 0.5 * errors[2]


def test_a_negative_scale_puts_a_positive_peak_on_the_longer_side():
    weight = torch.tensor([[8.0, *range(-7, 8), *[0] * 16]])
    allowed = allowed_for("w4a16", weight)
    signed = search_scales(weight, allowed, torch.ones(32), signed=True)
    assert signed.item() == pytest.approx(-1, rel=2**-7)
    assert search_scales(weight, allowed, torch.ones(32)).item() > 0
