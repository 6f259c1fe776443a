"""A source gives a sound checkpoint in each of the forms in which models are published."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import breaking
from tests.support.models import write_tiny_model
from tests.support.written import PLAIN, assert_within_half_a_step, write_checkpoint

INT8 = {"scheme": "int8-dynamic", "clipping": False, "errorFeedback": False}


def test_a_source_in_many_files_gives_the_same_bytes(tmp_path, model):
    whole = write_checkpoint(tmp_path / "whole", model, **INT8).files
    tensors = load_file(model / "model.safetensors")
    # Dealt out in turn, so that every fused group is split.
    files = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, model / file)
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert write_checkpoint(tmp_path / "parts", model, **INT8).files == whole


@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("compressed-tensors", "config.json"),
        ("sglang", "config.json"),
        ("ascend", "quant_model_description.json"),
    ],
)
def test_a_tied_head_gets_no_tensor_but_the_loader_is_told_to_leave_it(tmp_path, form, file):
    settings = {"tie_word_embeddings": True, "num_hidden_layers": 1}
    model = write_tiny_model(tmp_path / "source", "llama", **settings)
    written = write_checkpoint(tmp_path, model, format=form, **INT8 | PLAIN)
    assert written.decoded.state.keys() == written.source.keys()
    if form == "ascend":
        assert written.document(file)["lm_head.weight"] == "FLOAT"
    else:
        assert "lm_head" in written.document(file)["quantization_config"]["ignore"]


@pytest.mark.parametrize(
    ("scheme", "form"),
    [("int8-dynamic", "ascend"), ("w4a16", "compressed-tensors"), ("fp8-block", "fp8")],
)
def test_a_block_fp8_source_is_quantized_from_its_real_values(tmp_path, scheme, form):
    real, generator = {}, torch.Generator().manual_seed(0)

    def to_blocks(tensors):
        for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
            rows, columns = tensors[name].shape  # kv_a_proj_with_mqa ends in half a block.
            scales = (1 + torch.rand(-(-rows // 128), columns // 128, generator=generator)) / 500
            each = torch.kron(scales, torch.ones(128, 128))[:rows]
            tensors[name] = (tensors[name] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], real[name] = scales, tensors[name].float() * each

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    settings |= {"weight_block_size": [128, 128]}
    model = write_tiny_model(
        tmp_path / "source", "deepseek_v3", edit=to_blocks, quantization_config=settings
    )
    quantization = PLAIN | {"scheme": scheme, "format": form, "ignore": ["shared_experts"]}
    written = write_checkpoint(tmp_path, model, {"engine": {"device": "cuda"}}, **quantization)

    assert_within_half_a_step(written, scheme, real)
    tensors, quantized = written.tensors, written.decoded.codes
    restored = [name for name in real if name.removesuffix(".weight") not in quantized]
    assert {name.split(".")[4] for name in restored} == {"shared_experts", "kv_b_proj"}
    for name in restored:
        torch.testing.assert_close(tensors[name], real[name].bfloat16(), rtol=0, atol=0)
    with_scales = {n.removesuffix(".weight_scale_inv") for n in tensors if n.endswith("_inv")}
    assert with_scales == (quantized.keys() if form == "fp8" else set())


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "hy3", "deepseek_v3"])
def test_experts_stacked_as_transformers_holds_them_give_the_same_bytes(tmp_path, family):
    from transformers import AutoModelForCausalLM

    drop_mtp = breaking.without("model.layers.2.")  # As transformers does.
    flat = write_tiny_model(tmp_path / "flat", family, edit=drop_mtp)
    state = AutoModelForCausalLM.from_pretrained(flat, dtype=torch.bfloat16).state_dict()
    assert state["model.layers.1.mlp.experts.gate_up_proj"].ndim == 3
    # It widens some routers to float32.
    state |= {name: each.bfloat16() for name, each in state.items() if ".mlp.gate.weight" in name}
    stacked = shutil.copytree(flat, tmp_path / "stacked")
    save_file(state, stacked / "model.safetensors", {"format": "pt"})
    expected, actual = (
        write_checkpoint(tmp_path / f"job-{model.name}", model, **INT8).files
        for model in (flat, stacked)
    )
    assert actual == expected


def test_granites_stacks_are_written_one_expert_at_a_time(tmp_path):
    model = write_tiny_model(tmp_path / "source", "granite_moe")
    written = write_checkpoint(tmp_path, model, **INT8 | PLAIN)
    block = "model.layers.1.block_sparse_moe"
    gate, up = written.source[f"{block}.input_linear.weight"][2].chunk(2)
    down = written.source[f"{block}.output_linear.weight"][2]
    for name, exact in (("gate", gate), ("up", up), ("down", down)):
        module = f"{block}.experts.2.{name}_proj"
        error = written.decoded.state[f"{module}.weight"] - exact
        assert (error.abs() <= 0.5001 * written.decoded.steps[module]).all()


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"])
def test_an_mtp_layer_that_is_not_calibrated_is_kept_and_ignored(tmp_path, form):
    model = write_tiny_model(tmp_path / "source", "hy3")
    sections = {"calibration": {"mtp": "disabled"}}
    written = write_checkpoint(tmp_path, model, sections, scheme="fp8-static", format=form, **PLAIN)
    for name, exact in written.source.items():
        assert ".layers.2." not in name or torch.equal(written.decoded.state[name], exact)
    settings = written.document()["quantization_config"]
    # The draft's class has no table of fused modules.
    fused = ("self_attn.qkv_proj", "mlp.shared_mlp.gate_up_proj", "mlp.experts")
    listed = settings.get("ignore") or settings["ignored_layers"]
    assert {f"model.layers.2.{name}" for name in fused} <= set(listed)


@pytest.mark.parametrize("scheme", ["fp8-static", "int8-dynamic"])
def test_mtp_tensors_under_a_prefix_of_their_own_are_all_in_the_output(tmp_path, scheme):
    def add_mtp(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.0.")]:
            tensors[name.replace("model.", "mtp.")] = tensors[name].clone()
        tensors["mtp.fc.weight"] = torch.ones(128, 256, dtype=torch.bfloat16)

    model = write_tiny_model(tmp_path / "source", "qwen3", edit=add_mtp, num_hidden_layers=1)
    written = write_checkpoint(tmp_path, model, scheme=scheme, **PLAIN)
    assert written.decoded.state.keys() == written.source.keys()
    assert ("mtp.layers.0.mlp.up_proj" in written.decoded.codes) == (scheme == "int8-dynamic")
    assert_within_half_a_step(written, scheme)
