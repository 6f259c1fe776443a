"""Several schemes in one checkpoint. The decoder matches modules as each format's loader does."""

import pytest

from tests.support.models import write_tiny_model
from tests.support.written import PLAIN, relative_error, small_job, write_checkpoint

LAYER_0, LAYER_1 = "model.layers.0", "model.layers.1"


def rules(*pairs):
    return [{"match": match, "scheme": scheme} for match, scheme in pairs]


@pytest.fixture
def moe(tmp_path):
    return write_tiny_model(tmp_path / "source", "qwen3_moe")


def largest_codes(written):
    """Under min-max scales the largest code tells the type: 448, 127 or 7, and 6 or 4 in FP4."""
    return {name: int(codes.abs().max()) for name, codes in written.decoded.codes.items()}


def test_the_first_rule_that_matches_wins_and_ignore_wins_over_all(tmp_path, model):
    overrides = rules(("layers.0.self_attn", "w8a16"), ("self_attn", "fp8-static"))
    written = write_checkpoint(
        tmp_path,
        model,
        scheme="w4a16",
        overrides=overrides,
        ignore=["layers.1.self_attn.o_proj"],
        **PLAIN,
    )

    codes = largest_codes(written)
    assert codes[f"{LAYER_0}.self_attn.k_proj"] == codes[f"{LAYER_0}.self_attn.o_proj"] == 127
    assert max(codes[f"{LAYER_1}.self_attn.{n}_proj"] for n in "qkv") == 448
    assert f"{LAYER_1}.self_attn.o_proj" not in codes
    assert {code for name, code in codes.items() if ".mlp." in name} == {7}
    assert sorted(written.decoded.input_scales) == [f"{LAYER_1}.self_attn.{n}_proj" for n in "kqv"]
    assert written.document()["quantization_config"]["format"] == "mixed-precision"


@pytest.mark.parametrize("form", ["compressed-tensors", "modelopt"])
def test_the_experts_of_one_layer_take_their_own_scheme(tmp_path, moe, form):
    overrides = rules(("layers.1.mlp.experts", "fp8-static"), ("o_proj", "nvfp4a16"))
    written = write_checkpoint(
        tmp_path, moe, scheme="nvfp4", format=form, overrides=overrides, **PLAIN
    )

    decoded = written.decoded
    for name, code in largest_codes(written).items():
        is_fp8 = name.startswith(f"{LAYER_1}.mlp.experts")
        assert (code > 6) == is_fp8, name
        assert (name in decoded.input_scales) == (not name.endswith("o_proj")), name
        error = relative_error(decoded.state[f"{name}.weight"], written.source[f"{name}.weight"])
        assert error < (0.04 if is_fp8 else 0.13), name


def test_an_override_quantizes_what_routed_experts_alone_would_leave(tmp_path, moe):
    overrides = rules(("o_proj", "fp8-dynamic"))
    written = write_checkpoint(
        tmp_path, moe, scheme="w4a16", modules="routed-experts", overrides=overrides
    )

    outside = {name for name in written.decoded.codes if ".experts." not in name}
    assert outside == {f"{layer}.self_attn.o_proj" for layer in (LAYER_0, LAYER_1)}


def test_the_group_size_serves_an_override_too(tmp_path, model):
    written = write_checkpoint(
        tmp_path, model, scheme="fp8-dynamic", groupSize=32, overrides=rules(("o_proj", "w4a16"))
    )

    assert written.tensors[f"{LAYER_0}.self_attn.o_proj.weight_scale"].shape == (128, 128 // 32)


def test_only_the_inputs_of_modules_that_gain_by_it_are_smoothed(tmp_path, model):
    written = write_checkpoint(
        tmp_path, model, scheme="fp8-dynamic", overrides=rules(("mlp", "w4a16"))
    )

    def is_smoothed(norm):
        name = f"{LAYER_0}.{norm}.weight"
        return not written.decoded.state[name].equal(written.source[name])

    assert is_smoothed("post_attention_layernorm")
    assert not is_smoothed("input_layernorm")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"overrides": rules(("q_proj", "w8a16"))}, f"splits {LAYER_0}.self_attn.qkv_proj"),
        ({"overrides": rules(("down_proj", "w8a16"))}, f"splits {LAYER_0}.mlp.experts"),
        ({"overrides": rules(("experts.3", "w8a16"))}, f"w8a16 to {LAYER_0}.mlp.experts.3."),
        (
            {"overrides": rules(("v_proj", "w8a16"), ("self_attn", "fp8-dynamic"))},
            f"splits {LAYER_0}.self_attn.qkv_proj",
        ),
        ({"overrides": rules(("re:(", "w8a16"))}, "quantization.overrides: re:( is not a pattern"),
        ({"overrides": rules(("mlp", "w4a8"))}, "is refused for w4a8"),
        ({"overrides": rules(("mlp", "int8-pdmix"))}, "holds only these schemes: fp8-static, "),
        (
            {"scheme": "nvfp4", "format": "modelopt", "overrides": rules(("mlp", "w8a16"))},
            "the format modelopt holds only these schemes: fp8-static, nvfp4, nvfp4a16",
        ),
        (
            {"scheme": "fp8-static", "format": "fp8", "overrides": rules(("mlp", "fp8-dynamic"))},
            "several schemes need the format compressed-tensors or modelopt",
        ),
    ],
)
def test_a_mix_that_no_engine_could_load_is_refused(quantcal, tmp_path, moe, settings, words):
    result = quantcal("plan", small_job(tmp_path, moe, **{"scheme": "w4a16"} | settings))

    assert result.exit_code == 2, result.output
    assert words in result.stderr


@pytest.mark.parametrize("rule", ["self_atn", "lm_head", "mlp.gate", "layers.0.self_attn"])
def test_a_rule_that_changes_nothing_is_named(quantcal, tmp_path, moe, rule):
    overrides = rules(("self_attn", "w8a16"), (rule, "fp8-dynamic"))
    result = quantcal("plan", small_job(tmp_path, moe, scheme="w4a16", overrides=overrides))

    assert result.exit_code == 0, result.output
    assert f"quantization.overrides: {rule} matches no module" in result.stdout
