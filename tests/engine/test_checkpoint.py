import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantcal_api.spec import Model, Storage
from quantcal_worker.model.source import SourceModel
from quantcal_worker.model.weights import WeightReader
from tests.support import serving
from tests.support.jobs import run_here, write_job
from tests.support.rows import token_rows

FP8 = torch.float8_e4m3fn
SAMPLES = token_rows([30, 45, 60], seed=1)


@pytest.mark.parametrize(
    ("family", "granularity", "form", "arguments"),
    [
        ("llama", "per-tensor", "compressed-tensors", {}),
        ("qwen3", "per-head", "compressed-tensors", {}),
        ("qwen3", "per-tensor", "fp8", {"kv_cache_dtype": "fp8"}),
    ],
)
def test_vllm_serves_the_checkpoint_with_the_scales_that_were_written(
    output, model, family, granularity, form, arguments
):
    folder = output(family, granularity, form) / "model"
    with serving.serve(folder, "cpu", max_logprobs=-1, **arguments) as llm:
        assert llm.llm_engine.vllm_config.cache_config.cache_dtype == "fp8"
        loaded = serving.loaded_scales(llm)
        assert serving.divergences(llm, model(family), SAMPLES).max() < 0.02

    written = serving.written_scales(folder)
    assert len(written) == 2 * (4 + 2)
    assert loaded == written


@pytest.fixture
def quantize(tmp_path, output, model, rows):
    def write(family, quantization):
        reuse = {"from": str(output(family, "per-head") / "calibration")}
        sections = {"calibration": reuse, "quantization": quantization}
        return run_here(write_job(tmp_path, model(family), rows, **sections)) / "model"

    return write


def tells_all_inputs_apart(module):
    """bfloat16 has 128 values from a half to one: more than 8 bits with a scale can keep."""
    inputs = torch.zeros(128, module.input_size, dtype=torch.bfloat16)
    inputs[:, 0], inputs[:, 1] = 1, torch.arange(128, 256) / 256
    with torch.inference_mode():
        return len(module(inputs)[0].float().unique(dim=0)) == 128


@pytest.mark.parametrize(
    ("family", "quantization", "held_in", "bound"),
    [
        ("llama", {"scheme": "int8-static"}, torch.int8, 0.003),
        ("qwen3", {"scheme": "int8-dynamic"}, torch.int8, 0.001),
        ("qwen3", {"scheme": "fp8-dynamic"}, FP8, 0.008),
        ("qwen3", {"scheme": "fp8-dynamic", "format": "fp8"}, FP8, 0.008),
        # This model's keys and values are narrower than a block.
        ("qwen3", {"scheme": "fp8-block", "ignore": ["re:.*[qkv]_proj"]}, FP8, 0.008),
        ("qwen3", {"scheme": "w8a16"}, torch.int32, 0.001),
        ("qwen3", {"scheme": "w4a16"}, torch.int32, 0.04),
    ],
    ids=lambda value: value["scheme"] if isinstance(value, dict) else "",
)
def test_vllm_serves_each_dense_scheme(quantize, model, family, quantization, held_in, bound):
    folder, name = quantize(family, quantization), "model.layers.0.mlp.down_proj"
    with serving.serve(folder, "cpu", max_logprobs=-1) as llm:
        assert serving.weight_types(llm)[name] == held_in
        module = serving.engine_models(llm)["model"].get_submodule(name)
        assert tells_all_inputs_apart(module) == ("a16" in quantization["scheme"])
        assert serving.written_scales(folder).items() <= serving.loaded_scales(llm).items()
        assert serving.divergences(llm, model(family), SAMPLES).max() < bound


def test_a_layer_that_shares_a_cache_is_served_with_its_targets_scales(output, model):
    folder = output("gemma3n", "per-head") / "model"
    with serving.serve(folder, "cpu", max_logprobs=-1) as llm:
        loaded = serving.loaded_scales(llm)
        # With scales of 1 in the sharing layers it is 0.08.
        assert serving.divergences(llm, model("gemma3n"), SAMPLES).mean() < 0.05

    assert loaded == serving.written_scales(folder)
    for side in "kv":
        by_layer = [loaded[f"model.layers.{n}.self_attn.{side}_scale"] for n in range(4)]
        assert by_layer[2:] == by_layer[:2]
        assert by_layer[0] != by_layer[1]


def test_key_and_value_weights_that_a_sharing_layer_never_uses_are_left_out(tmp_path, model):
    """Google's checkpoints have them, and those that transformers saves do not."""
    source = shutil.copytree(model("gemma3n"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for layer, part in product((2, 3), ("k_proj", "v_proj", "k_norm")):
        name = f"model.layers.{{}}.self_attn.{part}.weight"
        assert name.format(layer) not in tensors
        tensors[name.format(layer)] = tensors[name.format(0)].clone()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})

    with_them, without = (
        WeightReader.of(SourceModel(Model(uri=str(folder)), Storage()))
        for folder in (source, model("gemma3n"))
    )
    assert with_them.tensors.keys() == without.tensors.keys()
