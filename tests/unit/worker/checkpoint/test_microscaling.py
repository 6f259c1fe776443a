"""NVFP4, MXFP4 and MXFP8 as they are stored, against compressed-tensors and against arithmetic."""

import pytest
import torch

from quantcal_api.schemes import PRESETS
from quantcal_worker.common import fp4
from quantcal_worker.quantization.fake_quant import FakeQuant
from quantcal_worker.quantization.formats import FORMATS
from quantcal_worker.quantization.formats.base import Linear, Quantized
from tests.support.stored import LOW
from tests.support.written import MICROSCALED, PLAIN

CT = "compressed-tensors"
FP8 = torch.float8_e4m3fn
SIZES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_fp4_values_take_the_bytes_worked_out_by_hand():
    values = torch.tensor([[*SIZES, *(-size for size in SIZES[1:]), 0.5, -6, 6]])
    packed = fp4.pack(values.to(FP8))
    assert packed.tolist() == [[0x10, 0x32, 0x54, 0x76, 0xA9, 0xCB, 0xED, 0x1F, 0x7F]]
    assert torch.equal(fp4.unpack(packed), values)


def decompress(written, tensors):
    """Runs the library's decompressor on one module's tensors, under the checkpoint's config."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(written.document()["quantization_config"])
    (group,) = config.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(config.format)
    return compressor.decompress(tensors, group)["weight"].float()


@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4a16", "mxfp4", "mxfp8"])
def test_the_librarys_decompressor_gives_exactly_the_values_that_were_meant(shared, scheme):
    written, args = shared("moe", scheme, CT, **PLAIN), PRESETS[scheme].scheme
    torch.manual_seed(0)
    if scheme == "mxfp8":
        values = (torch.randn(8, 64) * 100).clamp(-448, 448).to(FP8)
    else:
        values = (torch.tensor(SIZES)[torch.randint(8, (8, 64))] * torch.randn(8, 64).sign()).to(
            FP8
        )
    size, global_scale = args.weights.group_size, None
    scales = 2.0 ** torch.randint(-6, 8, (8, 64 // size))
    if scheme.startswith("nv"):
        global_scale = 2.0**-13
        scales *= (1 + torch.randint(8, scales.shape) / 8) * global_scale
    meant = Quantized(values, scales, torch.ones(1), None, global_scale)
    specs = FORMATS[CT].tensors(Linear(args, 8, 64, None, torch.bfloat16))
    stored = {name: spec.make(meant).to(spec.dtype) for name, spec in specs.items()}
    expected = values.float() * scales.repeat_interleave(size, 1)
    assert torch.equal(decompress(written, stored), expected)

    tensors = written.tensors
    for module in written.decoded.codes:
        stored = {name: tensors[f"{module}.{name}"] for name in specs}
        assert torch.equal(decompress(written, stored), written.decoded.state[f"{module}.weight"])


@pytest.mark.parametrize(("scheme", "form"), MICROSCALED)
def test_each_groups_step_is_the_finest_that_can_be_stored_and_does_not_clip(shared, scheme, form):
    written = shared("moe", scheme, form, **PLAIN)
    size, slack = (16, 1 + 1 / 8) if scheme.startswith("nv") else (32, 2)
    for module, steps in written.decoded.steps.items():
        peaks = written.source[f"{module}.weight"].unflatten(1, (-1, size)).abs().amax(-1)
        ratios = steps[:, ::size] * (448 if scheme == "mxfp8" else 6) / peaks
        assert 1 - 1e-6 <= ratios.min() <= ratios.max() < slack, module


@pytest.mark.parametrize("form", [CT, "modelopt"])
def test_the_widest_input_takes_the_largest_scale_and_value_in_every_expert(shared, form):
    decoded = shared("moe", "nvfp4", form, **PLAIN).decoded
    assert decoded.input_scales.keys() == decoded.codes.keys()
    for module, scale in decoded.input_scales.items():
        assert scale.item() == pytest.approx(-LOW / (448 * 6)), module


@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4a16"])
def test_both_formats_hold_the_same_nvfp4_values(shared, scheme):
    ours, theirs = (shared("moe", scheme, form, **PLAIN).decoded for form in (CT, "modelopt"))
    torch.testing.assert_close(ours.state, theirs.state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("scheme", "global_scale", "given", "rounded"),
    [
        # 6.3 / 6 is nearest to a scale of 1, which clips it. Ties go to the even code.
        ("nvfp4", [2.0**-3], [6.3, 2.5, -3.5, 0.25, 0.75], [6, 2, -4, 0, 1]),
        # The largest scale is 448 times the global one, and the smallest ones become zero.
        ("nvfp4", [2.0**-8], [99, 1], [10.5, 0.875]),
        ("nvfp4", [1.0], [0.001, 0], [0, 0]),
        # 6.3 / 6 is rounded up to a scale of 2.
        ("mxfp4", [], [6.3, 2.5, -0.6, 0.4], [6, 2, -1, 0]),
        ("mxfp4", [], [6, 0.5], [6, 0.5]),
        ("mxfp8", [], [450, 17, 0], [448, 16, 0]),
        ("mxfp8", [], [0], [0]),
    ],
)
def test_inputs_are_rounded_as_worked_out_by_hand(scheme, global_scale, given, rounded):
    rule, row = (
        FakeQuant.of(PRESETS[scheme].scheme.input_activations, global_scale),
        torch.zeros(64),
    )
    row[: len(given)] = torch.tensor(given)
    expected = [*rounded, *[0] * (64 - len(given))]
    assert rule.apply(row[None])[0].tolist() == pytest.approx(expected, rel=0, abs=1e-20)
