"""The files of a checkpoint, read with no decoder."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from quantcal_worker.quantization import layout
from quantcal_worker.stages.quantize import quantize
from tests.support.jobs import contents
from tests.support.models import write_tiny_model, written_tensors
from tests.support.stored import prepare_and_merge

FP8 = {"scheme": "fp8-static", "kvCache": {}, "errorFeedback": False}


@pytest.fixture
def checkpoint(job, tmp_path):
    def write(**settings):
        quantize(prepare_and_merge(job(quantization=FP8 | settings)))
        return tmp_path / "out" / "model"

    return write


def test_every_source_tensor_is_restored_or_copied(checkpoint, model):
    written = written_tensors(checkpoint())
    for name, original in load_file(model / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = written[f"{name}_scale"]
            restored = written[name].float() * scale
            # Three mantissa bits, and a smallest step of 2^-9.
            assert torch.allclose(restored, original.float(), rtol=2**-4, atol=float(scale) / 2**10)
            assert written[name.replace("weight", "input_scale")].item() == pytest.approx(0.01)
        else:
            assert torch.equal(written[name], original)
    # 0.01 lies between 163 and 164 times 2^-14, its neighbours in bfloat16.
    assert written["model.layers.1.self_attn.k_scale"].item() == 164 / 2**14


def test_the_index_lists_every_tensor_and_other_files_are_carried_over(checkpoint, model):
    for name in (
        "tokenizer.json",
        "additional_chat_templates/a.jinja",
        "pytorch_model.bin",
        "onnx/model.onnx",
    ):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    folder = checkpoint()
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {
        name: file.name for file in folder.glob("*.safetensors") for name in load_file(file)
    }
    assert (folder / "tokenizer.json").read_text() == "tokenizer.json"
    assert (
        folder / "additional_chat_templates/a.jinja"
    ).read_text() == "additional_chat_templates/a.jinja"
    assert not (folder / "pytorch_model.bin").exists()
    assert not (folder / "onnx").exists()


@pytest.mark.parametrize(
    ("form", "key"), [("compressed-tensors", "ignore"), ("fp8", "ignored_layers")]
)
def test_the_ignore_list_and_the_tensors_agree(checkpoint, model, capsys, form, key):
    write_tiny_model(model, "qwen3", tie_word_embeddings=True)
    folder = checkpoint(format=form, ignore=["layers.0.mlp", "re:.*1.*o_proj$", "mlp.gate"])
    assert "mlp.gate matches no linear module" in capsys.readouterr().err
    unquantized = {
        name.removesuffix(".weight")
        for name, tensor in written_tensors(folder).items()
        if name.endswith("_proj.weight") and tensor.dtype == torch.bfloat16
    }
    mlp = {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")}
    assert unquantized == mlp | {"model.layers.1.self_attn.o_proj"}
    listed = json.loads((folder / "config.json").read_text())["quantization_config"][key]
    assert set(listed) == unquantized | {"lm_head", "model.layers.0.mlp.gate_up_proj"}


def test_writers_share_the_work_and_the_last_one_publishes(job, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SHARD_BYTES", 200_000)
    alone = contents(checkpoint())
    assert sum(name.startswith("model-0") for name in alone) > 3
    shutil.rmtree(tmp_path / "out")

    spec = prepare_and_merge(job(quantization=FP8 | {"parallelism": 3}))
    for index in (2, 0, 1):
        assert not (tmp_path / "out/model/config.json").exists()
        quantize(spec, index)
    assert contents(tmp_path / "out/model") == alone
