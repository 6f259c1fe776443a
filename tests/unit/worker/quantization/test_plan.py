"""What `plan` refuses, and what it warns of."""

from typing import get_args

import pytest
from pydantic import ValidationError

from quantcal_api.schemes import FormatName, SchemeName
from quantcal_api.spec import Quantization
from tests.support import reference
from tests.support.models import write_tiny_model
from tests.support.refining import written
from tests.support.written import PAIRS, PLAIN, small_job, write_checkpoint

SLIMQUANT = {"scheme": "w4a8", "format": "slimquant"}


@pytest.fixture
def plan(quantcal, tmp_path):
    def run(family, config=(), **quantization):
        model = write_tiny_model(tmp_path / "source", family, **dict(config))
        return quantcal("plan", small_job(tmp_path, model, **quantization))

    return run


def test_every_pair_that_does_not_exist_is_refused():
    accepted = {*PAIRS, ("w4a8", "compressed-tensors")}  # The worker refuses the last.
    for pair in {(s, f) for s in get_args(SchemeName) for f in get_args(FormatName)} - accepted:
        with pytest.raises(ValidationError, match="needs one of these formats"):
            Quantization(scheme=pair[0], format=pair[1])


@pytest.mark.parametrize(
    ("family", "quantization", "words"),
    [
        ("llama", {"scheme": "int8-pdmix"}, "int8-pdmix needs one of these formats: ascend"),
        ("hy3", SLIMQUANT | {"ignore": ["o_proj"]}, "has no ignore list"),
        ("hy3", SLIMQUANT | {"modules": "routed-experts"}, "has no ignore list"),
        ("llama", SLIMQUANT, "only in routed experts"),
        ("hy3", {"scheme": "int8-dynamic", "format": "sglang", "ignore": ["experts"]}, "experts"),
        ("llama", {"scheme": "w4a16", "modules": "routed-experts"}, "nothing is left to quantize"),
        ("llama", {"scheme": "fp8-block"}, "64 outputs on each GPU, not a multiple of 128"),
        ("llama", {"scheme": "nvfp4", "groupSize": 32}, "always has groups of 16"),
        ("llama", {"scheme": "mxfp8", "groupSize": 32}, "always has groups of 32"),
        ("llama", {"scheme": "mxfp4", "format": "modelopt"}, "formats: compressed-tensors"),
    ],
)
def test_what_no_loader_could_read_is_refused(plan, family, quantization, words):
    result = plan(family, **quantization)
    assert result.exit_code == 2, result.output
    assert words in result.stderr


@pytest.mark.parametrize("command", ["plan", "prepare"])
@pytest.mark.parametrize(("family", "modules"), [("llama", "all"), ("hy3", "routed-experts")])
def test_w4a8_is_refused_for_vllm_before_anything_is_written(
    quantcal, tmp_path, command, family, modules
):
    model = write_tiny_model(tmp_path / "source", family)
    result = quantcal(command, small_job(tmp_path, model, scheme="w4a8", modules=modules))
    assert result.exit_code == 2, result.output
    assert all(words in result.stderr for words in ("noise", "w4a16", "fp8-dynamic", "slimquant"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("scheme", "width", "group"), [("nvfp4", 200, 16), ("mxfp8", 208, 32)])
def test_a_width_that_a_schemes_own_group_does_not_divide_is_refused(plan, scheme, width, group):
    result = plan("llama", {"intermediate_size": width}, scheme=scheme)
    assert result.exit_code == 2, result.output
    assert f"{width} inputs on each GPU, not a multiple of {group}" in result.stderr


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_only_mxfp4_experts_must_fill_whole_tiles_on_each_gpu(plan, scheme):
    result = plan("qwen3_moe", scheme=scheme)
    assert result.exit_code == 0, result.output
    assert ("on each GPU, not a multiple of 128" in result.output) == (scheme == "mxfp4")


def test_modelopt_refuses_a_router_whose_name_is_in_a_quantized_modules(plan):
    def add_dense_mlp(tensors):
        for name in [name for name in tensors if ".experts.0." in name]:
            twice = (1, 2) if "down_proj" in name else (2, 1)
            tensors[name.replace(".experts.0", "")] = tensors[name].repeat(twice)

    result = plan("qwen3_moe", {"edit": add_dense_mlp}, scheme="nvfp4", format="modelopt")
    assert result.exit_code == 2, result.output
    assert "cannot leave model.layers.0.mlp.gate unquantized" in result.stderr


@pytest.mark.parametrize(("mtp", "code"), [("auto", 2), ("disabled", 0)])
def test_hy3_in_modelopt_is_verified_only_without_its_draft(quantcal, tmp_path, mtp, code):
    model = write_tiny_model(tmp_path / "source", "hy3")
    sections = {"calibration": {"mtp": mtp}, "verification": {}}
    result = quantcal(
        "plan", small_job(tmp_path, model, sections, scheme="nvfp4", format="modelopt")
    )
    assert result.exit_code == code, result.output
    assert "MTP layer: its head has no name" in result.output


def test_microscaled_experts_with_biases_are_refused(plan):
    def add_biases(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name.replace(".weight", ".bias")] = tensors[name][:, 0].clone()

    result = plan("qwen3_moe", {"edit": add_biases}, scheme="mxfp8")
    assert result.exit_code == 2, result.output
    assert "no mxfp8 kernel for experts with biases" in result.stderr


def test_a_group_that_does_not_divide_a_width_is_refused_with_one_that_does(plan):
    result = plan("llama", {"intermediate_size": 192}, scheme="w4a16", groupSize=128)
    assert result.exit_code == 2
    assert "use a groupSize of 64" in result.stderr


@pytest.mark.parametrize(
    ("scheme", "form", "noted"),
    [
        ("int8-static", "compressed-tensors", True),
        ("int8-static", "ascend", True),
        ("fp8-static", "compressed-tensors", False),
    ],
)
@pytest.mark.parametrize("modules", ["all", "routed-experts"])
def test_plan_says_when_experts_cannot_be_static(plan, scheme, form, modules, noted):
    result = plan("qwen3_moe", scheme=scheme, format=form, modules=modules)
    assert result.exit_code == 0
    assert ("cannot serve static INT8 experts" in result.stderr) == noted


@pytest.mark.parametrize(("size", "noted"), [(128, True), (32, False)])
def test_plan_says_that_tp_2_cannot_serve_a_width_of_640_in_groups_of_128(plan, size, noted):
    settings = {"scheme": "w4a16", "groupSize": size, "ignore": ["self_attn"]}
    result = plan("llama", {"intermediate_size": 640}, **settings)
    assert result.exit_code == 0
    assert ("TP=2 or 4 cannot serve" in result.stderr) == noted
    assert ("down_proj would have 320 inputs" in result.stderr) == noted


def test_ignoring_the_router_spares_no_gate_proj_and_an_idle_rule_is_reported(tmp_path, capsys):
    model = write_tiny_model(tmp_path / "source", "deepseek_v3")
    rules = ["mlp.gate", "visual"]
    written = write_checkpoint(tmp_path, model, scheme="fp8-dynamic", ignore=rules, **PLAIN)
    assert "model.layers.0.mlp.gate_proj" in written.decoded.codes
    assert "model.layers.1.mlp.gate" not in written.decoded.codes
    warnings = capsys.readouterr().err
    assert "visual matches no linear module" in warnings
    assert "mlp.gate matches" not in warnings


def test_a_warning_says_that_transformers_misreads_nvfp4_experts(tmp_path, capsys):
    """Once transformers reads them, this fails, and the warning can go."""
    source = write_tiny_model(tmp_path / "source", "qwen3_moe")
    checkpoint = written(tmp_path / "job", source, "disabled", scheme="nvfp4a16")
    assert "leaves out the global scales of NVFP4 experts" in capsys.readouterr().err
    right, found = (
        reference.load(each).model.layers[1].mlp.experts.down_proj for each in (source, checkpoint)
    )
    assert found.norm() > 100 * right.norm()
