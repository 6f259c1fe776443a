"""`plan` refuses a source whose config and tensors disagree, or that is another kind of model."""

import json
from dataclasses import replace

import pytest
import torch

from quantcal_api.spec import Model, Storage
from quantcal_worker.model.checks.model_kind import why_not_generative
from quantcal_worker.model.checks.shapes import wrong_shape, wrong_shape_by_transformers
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import SourceModel
from tests.support.families import FAMILIES, SIZES
from tests.support.models import configure, to_fp8_blocks, write_tiny_model

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MODULE = "model.layers.1.mlp.up_proj"
WEIGHT = f"{MODULE}.weight"


def opened(folder):
    return SourceModel(Model(uri=str(folder)), Storage())


@pytest.mark.parametrize("family", FAMILIES)
def test_any_matrix_of_another_shape_is_named(tmp_path, family):
    source = opened(write_tiny_model(tmp_path, family))
    for name, tensor in source.tensors.items():
        if len(tensor.shape) == 2 and ".layers.2." not in name:
            rows, columns = tensor.shape
            for shape in ((rows + 1, columns), (rows, columns + 1)):
                assert name in wrong_shape(source.config, {name: replace(tensor, shape=shape)})


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "vocab_size", 509),
        ("llama", "num_key_value_heads", 4),
        ("llama", "num_hidden_layers", 1),
        ("granite_moe", "intermediate_size", 64),
        ("deepseek_v3", "kv_lora_rank", 256),
    ],
)
def test_the_refusal_names_the_configs_key(model, refused, family, key, value):
    configure(write_tiny_model(model, family), **{key: value})
    assert key in refused()


def test_another_family_is_compared_with_what_transformers_builds(tmp_path):
    from transformers import GlmConfig, GlmForCausalLM

    GlmForCausalLM(GlmConfig(**SIZES, pad_token_id=0, eos_token_id=2)).save_pretrained(tmp_path)
    source = opened(tmp_path)
    assert wrong_shape_by_transformers(source.config, source.tensors) is None
    narrower = ModelConfig(source.config.document | {"intermediate_size": 128})
    assert "gate_up_proj.weight of shape [512, 128], but its config gives [256, 128]" in (
        wrong_shape_by_transformers(narrower, source.tensors)
    )


def restored_with_scales(tensors):
    to_fp8_blocks(tensors)
    tensors[WEIGHT] = tensors[WEIGHT].bfloat16()


def one_restored(tensors):
    restored_with_scales(tensors)
    del tensors[f"{WEIGHT}_scale_inv"]


def one_without_scales(tensors):
    to_fp8_blocks(tensors)
    del tensors[f"{WEIGHT}_scale_inv"]


def one_in_integers(tensors):
    tensors[WEIGHT] = tensors[WEIGHT].to(torch.int8)


@pytest.mark.parametrize(
    ("settings", "edit", "words"),
    [
        (BLOCK_FP8, None, "none of its tensors is"),
        ({"quant_method": "awq"}, None, "none of its tensors is"),
        (None, to_fp8_blocks, "has no quantization_config"),
        (None, one_in_integers, WEIGHT),
        (BLOCK_FP8, restored_with_scales, f"{WEIGHT} is BF16 with scales"),
        (BLOCK_FP8, one_restored, f"{WEIGHT} is not FP8"),
        (BLOCK_FP8, one_without_scales, f"{WEIGHT} has no weight_scale_inv"),
        (BLOCK_FP8 | {"modules_to_not_convert": [MODULE]}, to_fp8_blocks, f"{WEIGHT} in FP8"),
        (BLOCK_FP8 | {"weight_block_size": [64, 64]}, to_fp8_blocks, "weight_block_size gives"),
    ],
)
def test_a_quantization_config_that_the_tensors_contradict(model, refused, settings, edit, words):
    write_tiny_model(model, "qwen3", edit=edit, quantization_config=settings)
    message = refused(engine={"device": "cuda"})
    assert "quantization_config" in message
    assert words in message


def test_a_block_fp8_source_may_list_a_module_that_is_not(model):
    settings = BLOCK_FP8 | {"modules_to_not_convert": [MODULE]}
    write_tiny_model(model, "qwen3", edit=one_restored, quantization_config=settings)
    assert opened(model).tensors[WEIGHT].dtype == "BF16"


@pytest.mark.parametrize(
    "name",
    ["Qwen3ForSequenceClassification", "Qwen3Model", "Qwen2ForRewardModel", "BertForMaskedLM"],
)
def test_a_class_that_does_not_generate_text(model, refused, name):
    configure(model, architectures=[name])
    assert f"does not generate text: its config.json makes it a {name}" in refused()


def test_an_embedding_model_with_a_causal_class(model, refused):
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (model / "modules.json").write_text(json.dumps(modules))
    assert "modules.json makes it an embedding model" in refused()


def test_a_config_that_names_no_class(model, refused):
    configure(model, architectures=None)
    assert "has no `architectures`" in refused()


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "ChatGLMModel", "Phi3ForCausalLM"])
def test_a_generative_class_may_have_any_name(name):
    assert why_not_generative(ModelConfig({"architectures": [name]}), pools=False) is None
