"""Checkpoints broken on purpose, in ways that show before any engine starts."""

import json
import shutil

import pytest

from quantcal_worker.stages.quantize import quantize
from tests.support import breaking
from tests.support.jobs import report_in
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN, small_job

EXPERT = "model.layers.1.mlp.experts.2"
DRAFT_INPUT = "model.layers.2.self_attn.o_proj.input_scale"
DOWN_INPUT = f"{EXPERT}.down_proj.input_global_scale"
SMOOTHED_INPUT = f"{EXPERT}.up_proj.input_global_scale"


@pytest.fixture(scope="module")
def written(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("audited")
    model = write_tiny_model(folder / "source", "hy3")
    settings = getattr(request, "param", {"scheme": "fp8-static", "kvCache": {}} | PLAIN)
    job = small_job(folder, model, {"verification": {}}, **settings)
    quantize(prepare_and_merge(job))
    shutil.copytree(folder / "out/model", folder / "sound")
    return folder


@pytest.fixture
def rejection(written, quantcal):
    shutil.copytree(written / "sound", written / "out/model", dirs_exist_ok=True)

    def verify():
        result = quantcal("verify", written / "job.yaml", "--outcome-file", written / "outcome")
        assert result.exit_code == 3, result.stderr
        assert result.stdout.startswith("Verdict:    FAILED\n")
        assert not (written / "out/model/config.json").exists()
        failure = json.loads((written / "outcome").read_text())["failure"]
        report = report_in(written / "out")
        assert (report["passed"], report["kl"], report["failures"]) == (False, None, [failure])
        return failure["cause"], failure["message"]

    return verify


@pytest.mark.parametrize(
    ("edit", "cause", "words"),
    [
        (breaking.times_ten(DRAFT_INPUT), "WrongScale", "is 0.1, where the statistics give 0.01"),
        (breaking.times_ten("model.layers.0.self_attn.k_scale"), "WrongScale", "k_scale is 0.1"),
        (breaking.renamed(".k_scale", ".key_scale"), "ScaleNotLoaded", "k_scale and 2 more"),
        (breaking.without(DRAFT_INPUT), "ScaleNotLoaded", DRAFT_INPUT),
        (breaking.without(f"{EXPERT}."), "TensorMissing", f"{EXPERT}.down_proj.weight and 2 more"),
        (breaking.without("model.layers.2."), "TensorMissing", "model.layers.2.eh_proj.weight"),
    ],
    ids=["input x10", "key x10", "KV renamed", "no input scale", "no expert", "no MTP layer"],
)
def test_each_broken_checkpoint_fails_with_its_own_reason(written, rejection, edit, cause, words):
    breaking.edit_tensors(written / "out/model", edit)
    found, message = rejection()
    assert found == cause
    assert words in message


@pytest.mark.parametrize("written", [{"scheme": "nvfp4", "errorFeedback": False}], indirect=True)
@pytest.mark.parametrize(
    ("edit", "cause", "words"),
    [
        (breaking.times_ten(DOWN_INPUT), "WrongScale", "is 6000, where the statistics give 600"),
        (breaking.times_ten(SMOOTHED_INPUT), "WrongScale", "where another reader of its input has"),
        (breaking.without(DOWN_INPUT), "ScaleNotLoaded", DOWN_INPUT),
        (breaking.without("weight_global_scale"), "ScaleNotLoaded", "weight_global_scale and"),
    ],
    ids=["input x10", "smoothed input x10", "no input scale", "no global scales"],
)
def test_nvfp4s_global_scales_are_audited(written, rejection, edit, cause, words):
    breaking.edit_tensors(written / "out/model", edit)
    found, message = rejection()
    assert found == cause
    assert words in message


def test_scales_in_a_file_that_the_index_leaves_out_would_not_be_loaded(written, rejection):
    path = written / "out/model/model.safetensors.index.json"
    listed = json.loads(path.read_text())["weight_map"].items()
    path.write_text(json.dumps({"weight_map": {n: f for n, f in listed if "kv" not in f}}))
    assert rejection()[0] == "ScaleNotLoaded"


def test_a_file_that_was_cut_short_is_named(written, rejection):
    path = written / "out/model/model-00001-of-00001.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    cause, message = rejection()
    assert cause == "TensorMissing"
    assert message.startswith(f"{path} has ")
