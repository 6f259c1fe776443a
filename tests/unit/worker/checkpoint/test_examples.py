"""Values that were worked out by hand from the loaders' source."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantcal_worker.common.errors import StageError
from tests.support.decoding import decode
from tests.support.models import write_tiny_model
from tests.support.written import PAIRS, PLAIN, assert_within_half_a_step, write_checkpoint

LAYER = "model.layers.0"
OUTPUT, EXPERT = f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.experts.0.down_proj"


@pytest.fixture
def holding(tmp_path):
    """Quantizes a model in which these modules start with these float32 values, and are else 0."""

    def write(starts, family="llama", **quantization):
        def edit(tensors):
            for module, values in starts.items():
                tensors[f"{module}.weight"] = torch.zeros(tensors[f"{module}.weight"].shape)
                tensors[f"{module}.weight"][0, : len(values)] = torch.tensor(values)

        model = write_tiny_model(tmp_path / "source", family, edit=edit, num_hidden_layers=1)
        return write_checkpoint(tmp_path, model, **PLAIN | quantization)

    return write


def test_fp8_weights_take_the_bytes_worked_out_by_hand(holding):
    written = holding({OUTPUT: [0.5, -1.12, 0.03, 0.9]}, scheme="fp8-static", format="fp8")
    stored = written.tensors[f"{OUTPUT}.weight"].view(torch.uint8)
    assert stored[0, :4].tolist() == [0x74, 0xFE, 0x54, 0x7B]
    assert written.tensors[f"{OUTPUT}.weight_scale"].item() == pytest.approx(0.0025)
    restored = written.decoded.state[f"{OUTPUT}.weight"][0, :4]
    assert restored.tolist() == pytest.approx([0.48, -1.12, 0.03, 0.88])


def test_int8_weights_take_the_values_worked_out_by_hand(holding):
    tensors = holding({OUTPUT: [0.5, -1.27, 0.03]}, scheme="int8-dynamic").tensors
    assert tensors[f"{OUTPUT}.weight"][0, :3].tolist() == [50, -127, 3]
    assert tensors[f"{OUTPUT}.weight_scale"][0].item() == pytest.approx(0.01)


def test_slimquant_stores_a_sixteenth_of_the_step(holding):
    values = [-0.7, -0.1, 0, 0.1, 0.2, 0.3, 0.7, -0.4]
    tensors = holding({EXPERT: values}, "qwen3_moe", scheme="w4a8", format="slimquant").tensors
    assert tensors[f"{EXPERT}.weight"].view(torch.uint8)[0, :4].tolist() == [0x9F, 1, 0x23, 0x7C]
    assert tensors[f"{EXPERT}.weight_scale"][0].item() == pytest.approx(0.00625)


def test_a_fused_group_shares_its_largest_scale(holding):
    amax = {"mlp.gate": 1, "mlp.up": -4, "self_attn.q": 1, "self_attn.k": 4, "self_attn.v": 2}
    starts = {f"{LAYER}.{name}_proj": [value] for name, value in amax.items()}
    tensors = holding(starts, scheme="fp8-static").tensors
    for module, (value,) in starts.items():
        assert tensors[f"{module}.weight_scale"] == torch.tensor(4 / 448)
        assert tensors[f"{module}.weight"].float()[0, 0] == 112 * value


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("scheme", ["fp8-static", "w4a16"])
def test_a_weight_that_is_not_finite_is_refused_by_name(holding, scheme, value):
    module = f"{LAYER}.mlp.down_proj"
    with pytest.raises(StageError, match=rf"{module}\.weight holds NaN or infinity"):
        holding({module: [1, value]}, scheme=scheme, smoothing=True)


def test_the_decoder_gives_the_outputs_of_the_ascend_example(tmp_path):
    tensors = {
        "weight": torch.tensor([[50, -127, 3]], dtype=torch.int8),
        "weight_scale": torch.tensor([[2.0**-7]]),
        "weight_offset": torch.zeros(1, 1),
        "input_scale": torch.tensor([2.0**-5]),
        "input_offset": torch.tensor([-20.0]),
        "deq_scale": torch.tensor([964689920]),
        "quant_bias": torch.tensor([-456], dtype=torch.int32),
        "bias": torch.tensor([0.25]),
    }
    save_file({f"m.{name}": each for name, each in tensors.items()}, tmp_path / "model.safetensors")
    types = {f"m.{name}": "FLOAT" if name == "bias" else "W8A8_MIX" for name in tensors}
    (tmp_path / "quant_model_description.json").write_text(json.dumps(types))
    (tmp_path / "config.json").write_text('{"dtype": "float16"}')
    decoded, x = decode(tmp_path), torch.tensor([[1, -0.5, 2]])
    assert decoded.static["m"](x).item() == 1.18359375
    assert decoded.dynamic["m"](x).item() == pytest.approx(1.19058, abs=1e-5)


def with_zeros(tensors):
    """A tensor, some rows and some groups."""
    tensors[f"{OUTPUT}.weight"].zero_()
    tensors[f"{LAYER}.self_attn.v_proj.weight"].zero_()
    tensors[f"{LAYER}.self_attn.q_proj.weight"][::3] = 0
    tensors[f"{LAYER}.mlp.down_proj.weight"][:, :128] = 0


@pytest.mark.parametrize("refined", [False, True])
@pytest.mark.parametrize(
    ("scheme", "form"),
    [
        pair
        for pair in PAIRS
        if pair[0].endswith(("static", "block", "16")) and "fp8" not in pair[1]
    ],
)
def test_zeros_stay_zeros_under_a_usable_scale(tmp_path, scheme, form, refined):
    settings = {"num_hidden_layers": 1, "num_key_value_heads": 4, "dtype": "float16"}
    model = write_tiny_model(tmp_path / "source", "qwen2", edit=with_zeros, **settings)
    switches = dict.fromkeys(PLAIN, refined)
    written = write_checkpoint(tmp_path, model, scheme=scheme, format=form, **switches)
    if not refined:
        assert_within_half_a_step(written, scheme)
    for module in written.decoded.codes:
        zeros = written.source[f"{module}.weight"].unflatten(1, (-1, 128)).eq(0).all(-1)
        assert not written.decoded.codes[module].unflatten(1, (-1, 128))[zeros].any()
