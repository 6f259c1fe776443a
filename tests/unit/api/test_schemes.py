"""Schemes as data, against the presets of compressed-tensors."""

import pytest

from quantcal_api.schemes import PRESETS, QuantizationArgs, QuantizationScheme

SCALE_DTYPES = {"torch.float8_e4m3fn": "float8_e4m3fn", "torch.uint8": "float8_e8m0fnu"}


def library_preset(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    def ours(args):
        return args and QuantizationArgs(
            dtype=f"{'fp' if args.type == 'float' else 'int'}{args.num_bits}",
            strategy=args.strategy,
            group_size=args.group_size,
            block_structure=args.block_structure,
            scale_dtype=SCALE_DTYPES.get(str(args.scale_dtype)),
            dynamic=args.dynamic,
        )

    scheme = preset_name_to_scheme(name, ["Linear"])
    return QuantizationScheme(
        weights=ours(scheme.weights), input_activations=ours(scheme.input_activations)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("fp8-static", "FP8"),
        ("fp8-dynamic", "FP8_DYNAMIC"),
        ("fp8-block", "FP8_BLOCK"),
        ("int8-dynamic", "W8A8"),
        ("w8a16", "W8A16"),
        ("w4a16", "W4A16"),
        ("nvfp4", "NVFP4"),
        ("nvfp4a16", "NVFP4A16"),
        ("mxfp4", "MXFP4"),
        ("mxfp8", "MXFP8"),
    ],
)
def test_a_scheme_means_what_the_library_means_by_it(ours, theirs):
    preset = PRESETS[ours]
    size = max(preset.group_sizes, default=preset.scheme.weights.group_size)
    weights = preset.scheme.weights.replace(group_size=size)

    assert preset.scheme.replace(weights=weights) == library_preset(theirs)


def test_the_two_levels_of_fp4_scales_can_be_stated():
    nvfp4, mxfp4 = library_preset("NVFP4"), library_preset("MXFP4")

    assert (nvfp4.weights.dtype.max, nvfp4.weights.strategy) == (6, "tensor_group")
    assert nvfp4.static_input.scale_dtype == "float8_e4m3fn"
    assert (mxfp4.weights.scale_dtype, mxfp4.static_input) == ("float8_e8m0fnu", None)
