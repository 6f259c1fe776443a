"""Later stages follow the quantization plan that `prepare` stored."""

import json

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.quantization.algorithms.gptq import BlockGptq
from quantcal_worker.stages.check import check
from quantcal_worker.stages.quantize import quantize
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN, Written, small_job, write_checkpoint


def stored_plan(folder):
    (path,) = folder.glob("out/work/*/quantization-*.json")
    return path


def test_it_holds_each_module_with_its_own_scheme(tmp_path):
    model = write_tiny_model(tmp_path / "source", "hy3")
    prepare_and_merge(small_job(tmp_path, model, scheme="w4a8", format="slimquant"))

    groups = json.loads(stored_plan(tmp_path).read_text())["groups"]
    found = {
        name: (group["scheme"]["weights"]["dtype"], group["observer"], group["algorithm"])
        for group in groups
        for name in group["targets"]
    }
    assert found["model.layers.1.mlp.experts.0.gate_up_proj"] == ("int4", "mse", "gptq")
    assert found["model.layers.1.self_attn.qkv_proj"] == ("int8", "minmax", "gptq")


def test_the_quantizer_follows_it_and_not_the_spec(tmp_path, model):
    spec = prepare_and_merge(small_job(tmp_path, model, scheme="w4a16", groupSize=64, **PLAIN))
    path = stored_plan(tmp_path)
    path.write_text(path.read_text().replace('"groupSize":64', '"groupSize":32'))

    quantize(spec)

    scales = Written(model, tmp_path / "out/model").tensors
    assert scales["model.layers.0.self_attn.q_proj.weight_scale"].shape == (128, 128 // 32)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("{")])
def test_one_that_is_lost_is_made_again(tmp_path, model, damage):
    whole = write_checkpoint(tmp_path / "whole", model, scheme="w4a16")
    spec = prepare_and_merge(small_job(tmp_path, model, scheme="w4a16"))
    damage(stored_plan(tmp_path))

    quantize(spec)

    assert Written(model, tmp_path / "out/model").files == whole.files


def test_another_version_of_an_algorithm_never_goes_on_with_it(tmp_path, model, monkeypatch):
    spec = prepare_and_merge(small_job(tmp_path, model, scheme="w4a16"))
    anew = spec.replace(output=spec.output.replace(overwrite=True))
    recipe = check(anew).plan.recipe
    monkeypatch.setattr(BlockGptq, "VERSION", 2)

    with pytest.raises(StageError, match="planned for version 1 of gptq"):
        quantize(spec)
    assert not list(tmp_path.glob("out/model/*.safetensors"))
    assert check(anew).plan.recipe != recipe
