"""Mistakes that would silently make a checkpoint wrong are prevented or refused."""

import json

import pytest

from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.families.base import Family
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.storage import Folder
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge

FP8 = {"scheme": "fp8-dynamic", "errorFeedback": False}


@pytest.mark.parametrize(
    "module",
    [
        "model.layers.3.mlp.gate.wg",
        "model.layers.3.router.proj",
        "model.layers.3.self_attn.indexer.weights_proj",
        "vision_tower.vision_model.encoder.layers.0.mlp.fc1",
    ],
)
def test_routers_indexers_and_towers_are_never_quantized(module):
    assert not Family().is_quantizable(module)
    assert Family().is_quantizable("model.layers.3.mlp.gate_proj")


def test_a_source_that_is_quantized_under_text_config_is_refused(quantcal, job, model):
    config = json.loads((model / "config.json").read_text())
    nested = config | {"quantization_config": {"quant_method": "compressed-tensors"}}
    (model / "config.json").write_text(json.dumps(config | {"text_config": nested}))

    result = quantcal("plan", job(quantization=FP8))

    assert (result.exit_code, "quantized already" in result.stderr) == (2, True)


def test_a_source_that_is_replaced_while_it_is_read_is_not_published(
    job, model, tmp_path, monkeypatch
):
    spec, write_shards = prepare_and_merge(job(quantization=FP8)), Writer.write_shards

    def then_replace(*arguments):
        yield from write_shards(*arguments)
        write_tiny_model(model, "qwen3", seed=1)

    monkeypatch.setattr(Writer, "write_shards", then_replace)
    with pytest.raises(StageError, match="has changed since"):
        quantize(spec)

    assert not (tmp_path / "out/model/config.json").exists()


def test_a_shard_that_lands_as_another_job_takes_over_is_not_left_for_it(
    job, tmp_path, monkeypatch
):
    old, write_stream = prepare_and_merge(job(quantization=FP8)), Folder.write_stream
    other = old.quantization.replace(ignore=["down_proj"])

    def overtaken(folder, name, content):
        finished = [bytes(piece) for piece in content]
        prepare(old.replace(quantization=other, output=old.output.replace(overwrite=True)))
        write_stream(folder, name, finished)

    monkeypatch.setattr(Folder, "write_stream", overtaken)
    with pytest.raises(StageError, match="taken over"):
        quantize(old)

    assert not list((tmp_path / "out/model").glob("*.safetensors"))
