"""Each scheme in each of its formats, as the loader would read it."""

import re
from collections import defaultdict

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu

from tests.support.models import write_tiny_model
from tests.support.stored import LOW, inputs_of
from tests.support.written import (
    MICROSCALED,
    PAIRS,
    PLAIN,
    assert_within_half_a_step,
    relative_error,
    write_checkpoint,
)

CT = "compressed-tensors"
# SlimQuant needs experts.
DENSE_PAIRS = [pair for pair in PAIRS if pair[1] != "slimquant"]
HOLD_SCALES_IN_16_BITS = [("int8-static", "ascend"), ("int8-pdmix", "ascend"), ("w4a16", CT)]
CASES = [
    *(("moe", *pair, "bfloat16") for pair in PAIRS),
    *(("dense", *pair, dtype) for pair in DENSE_PAIRS for dtype in ("bfloat16", "float16")),
    *(("moe", *pair, "float16") for pair in HOLD_SCALES_IN_16_BITS),
]

# A module, the site of its input, and the norm that makes that input.
READERS = {
    "dense": [
        ("0.self_attn.q_proj", "0.self_attn.qkv_proj", "0.input_layernorm"),
        ("0.self_attn.o_proj", "0.self_attn.o_proj", None),
        ("0.mlp.gate_proj", "0.mlp.gate_up_proj", "0.post_attention_layernorm"),
    ],
    "moe": [
        ("1.mlp.experts.3.gate_proj", "1.mlp.experts.gate_up_proj", "1.post_attention_layernorm"),
        ("2.self_attn.v_proj", "2.self_attn.qkv_proj", "2.input_layernorm"),
    ],
}


@pytest.mark.parametrize(("kind", "scheme", "form", "dtype"), CASES)
def test_plain_rounding_keeps_every_tensor_within_half_a_step(shared, kind, scheme, form, dtype):
    written = shared(kind, scheme, form, dtype, **PLAIN)
    decoded, source = written.decoded, written.source
    assert decoded.state.keys() == source.keys()
    projections = {name.removesuffix(".weight") for name in source if "_proj.weight" in name}
    assert decoded.codes.keys() == projections - {"model.layers.2.eh_proj"}
    assert decoded.quantize_input.keys() == (set() if "a16" in scheme else decoded.codes.keys())
    assert_within_half_a_step(written, scheme)
    for name, exact in source.items():
        module, _, part = name.rpartition(".")
        if module in decoded.static and part == "bias":
            step = decoded.steps[module][:, 0] * decoded.input_scales[module]
            assert ((decoded.state[name] - exact).abs() <= 0.51 * step).all()
        elif module not in decoded.codes or part == "bias":
            assert torch.equal(decoded.state[name], exact), name


# test_microscaling.py has the others, whose scales are rounded to 8 bits.
@pytest.mark.parametrize(("scheme", "form"), [pair for pair in PAIRS if pair not in MICROSCALED])
def test_steps_are_no_coarser_than_the_number_type_needs(shared, scheme, form):
    decoded = shared("moe", scheme, form, **PLAIN).decoded
    largest = {"fp8": 448, "int": 127, "w8a": 127, "w4a": 7}[scheme[:3]]
    # Not fused, so each has scales of its own.
    for module in (name for name in decoded.codes if name.endswith(("o_proj", "down_proj"))):
        most = 127 if form == "slimquant" and ".experts." not in module else largest
        # A scale that is rounded up to bfloat16 grows by up to one part in 128.
        assert most * 127 / 128 - 0.5 <= decoded.codes[module].abs().max() <= most
    held = defaultdict(float)  # The engine keeps the largest of a layer's experts' scales.
    for module, scale in decoded.input_scales.items():
        site = re.sub(r"experts\.\d+", "experts", module)
        held[site] = max(held[site], scale.item())
    for scale in held.values():
        assert 1 - 1e-6 <= scale * largest / -LOW <= 1 + 1 / 128


def output_error(written, module, site, norm):
    module, site, state = f"model.layers.{module}", f"model.layers.{site}", written.decoded.state
    weight, bias = f"{module}.weight", f"{module}.bias"
    # Tokens that calibration has not seen. The first and the last are made extremes.
    x = inputs_of(site, 256, state[weight].shape[1], seed=99)[1:-1]
    exact = linear(x, written.source[weight], written.source.get(bias))
    if norm:
        norm = f"model.layers.{norm}.weight"
        x = x * state[norm] / written.source[norm]
    x = written.decoded.quantize_input.get(module, torch.clone)(x)
    return relative_error(linear(x, state[weight], state.get(bias)), exact)


@pytest.mark.parametrize(
    ("kind", "scheme", "form"),
    [
        *(("dense", *pair) for pair in DENSE_PAIRS if pair[1] != "angelslim"),
        *(("moe", *pair) for pair in (("w4a8", "slimquant"), ("fp8-static", CT))),
    ],
)
def test_the_refinements_lower_a_layers_output_error(shared, kind, scheme, form):
    refined, plain = shared(kind, scheme, form), shared(kind, scheme, form, **PLAIN)
    for reader in READERS[kind]:
        assert output_error(refined, *reader) < output_error(plain, *reader), reader


@pytest.mark.parametrize(
    ("scheme", "switch"),
    [
        *(("w4a16", switch) for switch in PLAIN),
        ("int8-static", "smoothing"),
        ("int8-static", "errorFeedback"),
    ],
)
def test_each_refinement_helps_alone_and_can_be_turned_off(shared, scheme, switch):
    alone = shared("dense", scheme, CT, **PLAIN | {switch: True})
    plain, reader = shared("dense", scheme, CT, **PLAIN), READERS["dense"][0]
    assert output_error(alone, *reader) < output_error(plain, *reader)
    norm, module = "model.layers.0.input_layernorm.weight", "model.layers.0.self_attn.q_proj"
    assert torch.equal(alone.decoded.state[norm], plain.source[norm]) == (switch != "smoothing")
    same_steps = torch.equal(alone.decoded.steps[module], plain.decoded.steps[module])
    assert same_steps == (switch == "errorFeedback")


def test_the_angelslim_format_is_never_refined(shared):
    assert_within_half_a_step(shared("dense", "fp8-static", "angelslim"), "fp8-static")


def through_mlp(state, layer, block, x):
    def project(name, x):
        module = f"{layer}.{block}.{name}_proj"
        return linear(x, state[f"{module}.weight"], state.get(f"{module}.bias"))

    x = rms_norm(x, x.shape[-1:], state[f"{layer}.post_attention_layernorm.weight"])
    return project("down", silu(project("gate", x)) * project("up", x))


def test_both_sides_of_a_smoothing_mapping_are_written_biases_included(tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.up_proj.bias"] *= 20

    model = write_tiny_model(
        tmp_path / "source", "llama", mlp_bias=True, num_hidden_layers=1, edit=enlarge
    )
    written = write_checkpoint(tmp_path, model, scheme="int8-dynamic")
    bias = "model.layers.0.mlp.up_proj.bias"
    assert relative_error(written.decoded.state[bias], written.source[bias]) > 0.1
    x = inputs_of("model.layers.0.mlp.gate_up_proj", 64, 128)
    actual, exact = (
        through_mlp(state, "model.layers.0", "mlp", x)
        for state in (written.decoded.state, written.source)
    )
    assert relative_error(actual, exact) < 0.05


def test_smoothing_reaches_every_expert_and_leaves_the_routers_scores_exact(shared):
    written = shared("moe", "int8-dynamic", CT, errorFeedback=False)
    state, source = written.decoded.state, written.source
    for layer in ("model.layers.1", "model.layers.2"):
        norm, router = f"{layer}.post_attention_layernorm.weight", f"{layer}.mlp.router.gate.weight"
        assert not torch.equal(state[norm], source[norm])
        assert torch.equal(state[router] * state[norm], source[router] * source[norm])
        x = inputs_of(f"{layer}.mlp.experts.gate_up_proj", 64, 128)
        for block in ("mlp.shared_mlp", *(f"mlp.experts.{expert}" for expert in range(4))):
            actual, exact = (through_mlp(each, layer, block, x) for each in (state, source))
            assert relative_error(actual, exact) < 0.05


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pd_mix_gives_one_output_by_its_static_and_dynamic_formulas(shared, dtype):
    written = shared("dense", "int8-pdmix", "ascend", dtype, **PLAIN)
    decoded = written.decoded
    assert len(decoded.static) == 4
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).clamp(-4, 4)
    for module, static in decoded.static.items():
        weight = decoded.state[f"{module}.weight"]
        exact = linear(x, weight, written.source.get(f"{module}.bias"))
        # Neither step is above the static one, and rounding leaves a twelfth of its square.
        noise = decoded.input_scales[module] * weight.norm(dim=1) / 12**0.5
        for output in (static(x), decoded.dynamic[module](x)):
            assert ((output - exact) / noise).square().mean() < 1.1


def test_pd_mix_types_attention_as_mixed_and_all_else_as_dynamic(shared):
    written = shared("moe", "int8-pdmix", "ascend", **PLAIN)
    types = written.document("quant_model_description.json")
    assert types["model_quant_type"] == "W8A8_MIX"
    for module in written.decoded.codes:
        kind = "W8A8_MIX" if ".self_attn." in module else "W8A8_DYNAMIC"
        assert types[f"{module}.weight"] == types[f"{module}.weight_scale"] == kind


@pytest.mark.parametrize("form", [CT, "ascend"])
def test_static_int8_leaves_only_routed_experts_dynamic(shared, form):
    decoded = shared("moe", "int8-static", form, **PLAIN).decoded
    assert decoded.input_scales.keys() == {m for m in decoded.codes if ".experts." not in m}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", ["int8-static", "int8-pdmix"])
def test_ascends_derived_tensors_follow_modelslims_formulas(shared, scheme, dtype):
    written = shared("dense", scheme, "ascend", dtype, **PLAIN)
    tensors, module = written.tensors, "model.layers.0.self_attn.k_proj"
    inputs, weights = tensors[f"{module}.input_scale"], tensors[f"{module}.weight_scale"]
    for scale in (inputs, weights):
        assert torch.equal(scale.to(getattr(torch, dtype)).float(), scale)
    expected = inputs * weights[:, 0]
    stored = expected.view(torch.int32).long() if dtype == "float16" else expected
    torch.testing.assert_close(tensors[f"{module}.deq_scale"], stored, rtol=0, atol=0)
    assert tensors[f"{module}.input_offset"].tolist() == [0]
    steps = (written.source[f"{module}.bias"].double() / expected).round()
    assert tensors[f"{module}.quant_bias"].tolist() == steps.tolist()


def test_w4a16_can_take_routed_experts_alone_in_groups_of_32(shared):
    written = shared("moe", "w4a16", CT, modules="routed-experts", groupSize=32, **PLAIN)
    experts = {name.removesuffix(".weight") for name in written.source if ".experts." in name}
    assert written.decoded.codes.keys() == experts
    assert written.tensors["model.layers.2.mlp.experts.0.up_proj.weight_scale"].shape == (128, 4)
    assert_within_half_a_step(written, "w4a16")
    for name, exact in written.source.items():
        assert ".experts." in name or torch.equal(written.decoded.state[name], exact)
