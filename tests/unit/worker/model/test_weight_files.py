"""The source is the model that transformers loads from the folder, or it is refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantcal_api.spec import Model, Storage
from quantcal_worker.model.source import INDEX, SourceModel
from quantcal_worker.model.weight_files import weight_paths
from tests.support.models import configure, write_tiny_model
from tests.support.written import PLAIN, write_checkpoint

SINGLE, NORM = "model.safetensors", "model.norm.weight"
FP8 = {"scheme": "fp8-dynamic"} | PLAIN


def other_weights(model, name):
    """Writes the same tensors with other values, and returns them."""
    tensors = {key: each + 1 for key, each in load_file(model / SINGLE).items()}
    (model / name).parent.mkdir(exist_ok=True)
    save_file(tensors, model / name, {"format": "pt"})
    return tensors


def write_index(model, weight_map):
    (model / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def shard(model, also_in_second=()):
    tensors = load_file(model / SINGLE)
    (model / SINGLE).unlink()
    files = {name: "b.safetensors" if ".1." in name else "a.safetensors" for name in tensors}
    for file, more in (("a.safetensors", {}), ("b.safetensors", dict(also_in_second))):
        own = {name: each for name, each in tensors.items() if files[name] == file}
        save_file(own | more, model / file, {"format": "pt"})
    write_index(model, files)
    return files


def both_formats(model):
    other_weights(model, "consolidated.safetensors")
    (model / "params.json").write_text("{}")


def variant_and_pickle(model):
    other_weights(model, "model.fp16.safetensors")
    (model / "pytorch_model.bin").write_text("never opened")


def stray_beside_shards(model):
    other_weights(model, "model_old.safetensors")
    shard(model)


def stale_index(model):
    write_index(model, {NORM: "model-00001-of-00002.safetensors"})


def named_in_the_config(model):
    other_weights(model, "best/weights.safetensors")
    configure(model, transformers_weights="best/weights.safetensors")


def listed_elsewhere_or_not_at_all(model):
    files = shard(model) | {NORM: "b.safetensors"}
    del files["lm_head.weight"]
    write_index(model, files)


def equal_duplicate(model):
    shard(model, {NORM: load_file(model / SINGLE)[NORM].clone()})


@pytest.mark.parametrize(
    "arrange",
    [
        both_formats,
        variant_and_pickle,
        stray_beside_shards,
        stale_index,
        named_in_the_config,
        listed_elsewhere_or_not_at_all,
        equal_duplicate,
    ],
)
def test_the_stages_and_the_engine_read_what_transformers_loads(tmp_path, arrange):
    from transformers import AutoModelForCausalLM

    write_tiny_model(tmp_path / "m1", "qwen3", seed=1)
    model = write_tiny_model(tmp_path / "m[1]", "qwen3")
    arrange(model)
    loaded = AutoModelForCausalLM.from_pretrained(model).state_dict()

    source = SourceModel(Model(uri=str(model)), Storage())
    assert source.tensors.keys() == loaded.keys()
    for name, tensor in source.tensors.items():
        content = source.origin.read(tensor.file, tensor.start, tensor.end)
        assert torch.equal(torch.frombuffer(content, dtype=torch.bfloat16), loaded[name].flatten())
    assert weight_paths(model) == [model / name for name in source.weight_files]


def test_the_checkpoint_does_not_point_at_the_sources_file(tmp_path, model):
    named_in_the_config(model)
    assert "transformers_weights" not in write_checkpoint(tmp_path, model, **FP8).document()


def test_a_draft_layer_may_be_indexed_in_a_file_of_its_own(model):
    save_file({"mtp.fc.weight": torch.ones(2, 2)}, model / "mtp.safetensors")
    listed = dict.fromkeys(load_file(model / SINGLE), SINGLE)
    write_index(model, listed | {"mtp.fc.weight": "mtp.safetensors"})
    assert "mtp.fc.weight" in SourceModel(Model(uri=str(model)), Storage()).tensors


def test_a_second_file_with_no_index(model, refused):
    other_weights(model, "model_old.safetensors")
    assert "model_old.safetensors beside model.safetensors" in refused()


def test_one_file_beside_indexed_shards(model, refused):
    tensors = other_weights(model, "newer")
    shard(model)
    save_file(tensors, model / SINGLE)
    assert "an index of a.safetensors and 1 more" in refused()


def test_a_pickle_that_transformers_would_prefer(model, refused):
    (model / SINGLE).rename(model / "export.safetensors")
    (model / "pytorch_model.bin").touch()
    assert "pytorch_model.bin, which transformers would load" in refused()


def test_two_values_of_one_tensor(model, refused):
    shard(model, {NORM: torch.zeros(128, dtype=torch.bfloat16)})
    assert f"b.safetensors and a.safetensors hold different values of {NORM}" in refused()


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "hf_quant_config.json",
    ],
)
def test_a_file_that_makes_a_loader_load_something_else(model, refused, name):
    shard(model)
    (model / name).write_text("{}")
    assert name in refused()


def test_an_adapter_among_the_weights(model, refused):
    shard(model, {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(8, 128)})
    assert "q_proj.lora_A.weight" in refused()


def test_a_stray_head_that_would_make_vllm_untie_the_model(model, refused):
    other_weights(model, "untied.safetensors")
    write_tiny_model(model, "qwen3", tie_word_embeddings=True)
    shard(model)
    assert "untied.safetensors, which is not part of the model, holds lm_head" in refused()


@pytest.mark.parametrize(
    "name", ["config.json", SINGLE, "chat_template.jinja", "additional_chat_templates/tools.jinja"]
)
def test_a_dangling_link(model, refused, name):
    (model / name).parent.mkdir(exist_ok=True)
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("gone")
    assert f"dangling link at {name}" in refused()


def test_a_dangling_link_among_logs_matters_only_if_it_is_to_be_copied(
    model, refused, quantcal, job
):
    (model / "wandb").mkdir()
    (model / "wandb/latest-run").symlink_to("gone")
    assert quantcal("plan", job(quantization=FP8)).exit_code == 0
    assert "wandb/latest-run" in refused(quantization=FP8, output={"copyFiles": ["wandb/*"]})


@pytest.mark.parametrize("arguments", [{"load_format": "mistral"}, {"config_format": "mistral"}])
def test_the_engine_cannot_be_told_to_read_other_files(refused, arguments):
    assert next(iter(arguments)) in refused(engine={"args": arguments})
