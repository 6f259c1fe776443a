"""Seeded properties of packing, scaling and error feedback."""

import random

import pytest
import torch

from quantcal_api.schemes import QuantDType, QuantizationArgs
from quantcal_worker.quantization import scaling
from quantcal_worker.quantization.algorithms import gptq
from quantcal_worker.quantization.channel_stats import InputStats
from quantcal_worker.quantization.formats import compressed_tensors, slimquant
from tests.support.decoding.slimquant import unpack_slimquant
from tests.support.stored import inputs_of

CPU = torch.device("cpu")


def minmax_scales(weight, args):
    return scaling.WeightScales(args, torch.float32, float(weight.abs().max())).minmax(weight)


def fitted(blocks):
    unused = torch.empty(0)
    return gptq.BlockGptq.fit(InputStats("x", unused, unused, gptq.ENOUGH_TOKENS, blocks), CPU)


def seeded(seed):
    return random.Random(seed), torch.Generator().manual_seed(seed)


def test_nibbles_are_packed_as_worked_out_by_hand():
    values = torch.tensor([[-8, -1, 0, 1, 2, 3, 7, -4]], dtype=torch.int8)
    assert compressed_tensors.pack(values, 4).tolist() == [[1337628784]]
    assert slimquant.pack(values).tolist() == [[-113, 1, 35, 124]]


def test_what_is_packed_unpacks_to_the_same_values():
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    for choose, generator in map(seeded, range(30)):
        shape = torch.Size((choose.randint(1, 9), 8 * choose.randint(1, 9)))
        values = torch.randint(-8, 8, shape, generator=generator, dtype=torch.int8)
        assert torch.equal(unpack_from_int32(compressed_tensors.pack(values, 4), 4, shape), values)
        assert torch.equal(unpack_slimquant(slimquant.pack(values)), values)


def test_each_block_of_an_odd_shape_has_the_scale_of_its_own_peak():
    kind = QuantizationArgs(dtype="fp8", strategy="block", block_structure=(128, 128))
    for choose, generator in map(seeded, range(30)):
        shape = [choose.choice([1, 5, 127, 128, 129, 300]) for _ in range(2)]
        values = torch.randn(shape, generator=generator)
        scales = minmax_scales(values, kind)
        steps = scaling.expand(scales, kind, *shape).expand(shape)
        for row in range(0, shape[0], 128):
            for column in range(0, shape[1], 128):
                block = slice(row, row + 128), slice(column, column + 128)
                assert torch.allclose(steps[block], values[block].abs().max() / 448)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_scale_is_exact_in_its_type_and_never_zero_or_too_small(dtype):
    peaks = torch.cat([torch.zeros(1), torch.logspace(-12, 4, 500)])
    scales = scaling.scale_for(peaks, QuantDType.INT8, dtype)
    assert torch.equal(scales.to(dtype).float(), scales)
    assert (scales > 0).all()
    assert (peaks / scales).max() <= 127.0001


def textbook_gptq(weights, hessian, scales, number):
    """Algorithm 1 of the paper with its activation order, in float64."""
    order = hessian.diag().argsort(descending=True)
    work, scales = weights.double()[:, order], scales.double()[:, order]
    upper = torch.linalg.cholesky(hessian[order][:, order].inverse(), upper=True)
    stored = torch.empty_like(work)
    for column in range(len(order)):
        steps = (work[:, column] / scales[:, column]).clamp(number.min, number.max)
        stored[:, column] = (
            steps.to(torch.float8_e4m3fn) if number is QuantDType.FP8 else steps.round()
        )
        error = (work[:, column] - stored[:, column] * scales[:, column]) / upper[column, column]
        work[:, column:] -= error[:, None] * upper[column, column:]
    return stored[:, order.argsort()].float()


@pytest.mark.parametrize(
    ("kind", "count", "width"),
    [
        (QuantizationArgs(dtype="int4", strategy="group", group_size=16), 3, 32),
        (QuantizationArgs(dtype="int8", strategy="channel"), 2, 24),
        (QuantizationArgs(dtype="fp8", strategy="tensor"), 1, 17),
    ],
)
def test_error_feedback_rounds_as_textbook_gptq_does(kind, count, width):
    for seed in range(3):
        weights = torch.randn(7, count * width, generator=seeded(seed)[1])
        x = inputs_of(str(seed), 200, count * width)
        blocks = torch.stack([part.T @ part / len(x) for part in x.split(width, 1)])
        scales = scaling.expand(minmax_scales(weights, kind), kind, 7, len(x.T))
        actual = fitted(blocks).round(weights, scales, kind.dtype)

        hessian = torch.block_diag(*blocks).double()
        energy = hessian.diag()
        hessian += (0.002 * energy + 0.01 * energy.median()).diag()
        expected = textbook_gptq(weights, hessian, scales.expand_as(weights), kind.dtype)
        assert torch.equal(actual, expected)
        assert not torch.equal(actual, scaling.nearest(weights / scales, kind.dtype))


@pytest.mark.parametrize("products", [torch.zeros(2, 8, 8), torch.eye(8).repeat(2, 1, 1)])
def test_silent_or_unrelated_channels_are_rounded_to_the_nearest(products):
    weights, scales = torch.randn(5, 16, generator=seeded(0)[1]), torch.full((5, 1), 0.05)
    actual = fitted(products).round(weights, scales, QuantDType.INT8)
    assert torch.equal(actual, (weights / scales).round())
