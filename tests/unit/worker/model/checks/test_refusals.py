"""A folder that holds no usable model is refused with advice that fits what it does hold."""

import json

import pytest

from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.checks.config_types import wrong_types
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.source import INDEX, SourceModel
from tests.support.families import COMMON_CONFIG


def read(uri):
    source = SourceModel(Model(uri=uri), Storage())
    return source.config, source.tensors


@pytest.fixture
def refusal(tmp_path):
    def refused(files, path=""):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        with pytest.raises(StageError) as caught:
            read(f"{tmp_path}/{path}")
        assert caught.value.cause is Cause.INVALID_MODEL
        return caught.value.message

    return refused


@pytest.mark.parametrize(
    ("names", "path", "words"),
    [
        ("config.json pytorch_model-00001-of-00002.bin", "", "Pickle files are never loaded"),
        ("config.json model.pt", "", "Pickle files are never loaded"),
        ("params.json consolidated.00.pth", "", "its maker's own format"),
        ("model-Q4_K_M.gguf", "", "GGUF is llama.cpp's format"),
        ("model-Q4_K_M.gguf", "model-Q4_K_M.gguf", "GGUF is llama.cpp's format"),
        ("adapter_config.json adapter_model.bin", "", "merge_and_unload"),
        ("config.json adapter_model.safetensors", "", "merge_and_unload"),
        ("checkpoint-5/config.json training_args.bin", "", "There is one in checkpoint-5/"),
        ("config.json model.safetensors", "model.safetensors", "Name the model's folder"),
        ("", "Qwen/Qwen3-8B", "hf://ORG/NAME"),
    ],
)
def test_another_form_of_model(refusal, names, path, words):
    assert words in refusal(dict.fromkeys(names.split(), b"{}"), path)


def safetensors(**entry):
    header = json.dumps({"w": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | entry})
    return len(header).to_bytes(8, "little") + header.encode()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b'{"text_config": "x"}', 'text_config must be an object, not "x"'),
        (
            "config.json",
            b'{"model_type": "llama", "vocab_size": "9"}',
            "vocab_size must be a whole",
        ),
        ("config.json", b'{"rope_scaling": {"factor": NaN}}', "factor must be a number, not NaN"),
        ("config.json", b"[" * 5000, "config.json: "),
        (INDEX, b'{"weight_map": ["a"]}', "weight_map must map tensors to files"),
        (INDEX, b'{"weight_map": {"a": []}}', "weight_map must map tensors to files"),
        ("model.safetensors", safetensors(shape=["2"]), "has a damaged header at w"),
        ("model.safetensors", safetensors(dtype=[]), "has a damaged header at w"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_of_the_wrong_type(refusal, name, content, words):
    assert words in refusal({"config.json": b"{}", name: content})


def test_a_config_that_passes_gives_every_fact_without_an_exception():
    facts = [name for name, each in vars(ModelConfig).items() if isinstance(each, property)]
    odd = [None, True, -1, 0, 2.5, float("inf"), "8", [], [0, 0], ["a"], {}, {"a": 1}]
    changes = [
        change
        for value in odd
        for change in (
            *({key: value} for key in (*COMMON_CONFIG, "text_config", "quantization_config")),
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": value}},
            {"rope_parameters": {"rope_type": "yarn", "factor": value}},
            {"rope_parameters": {"type": "yarn", "original_max_position_embeddings": value}},
        )
    ]
    documents = [COMMON_CONFIG | change for change in changes]
    passing = [each for each in documents if not any(wrong_types(each, tested=False))]
    assert len(documents) / 2 < len(passing) < len(documents)
    assert "max_length" in facts
    for document in passing:
        for fact in facts:
            getattr(ModelConfig(document).unquantized(), fact)
            getattr(ModelConfig(document), fact)
