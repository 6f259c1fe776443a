"""Checks the refusals that need a running engine, or vLLM's own code."""

import json

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine import environment
from quantcal_worker.engine.patches import Patches
from quantcal_worker.model.checks.model_kind import why_not_generative
from quantcal_worker.model.config import ModelConfig
from quantcal_worker.stages.check import check
from tests.support import breaking
from tests.support.jobs import load_spec, run_here, write_job
from tests.support.models import write_tiny_model


def test_one_nan_fails_the_job_by_module_and_unit_and_publishes_nothing(tmp_path, rows):
    def poison(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan

    model = write_tiny_model(tmp_path / "model", "qwen3", edit=poison)
    with pytest.raises(StageError, match=r"layers\.1\.mlp\.down_proj saw NaN .* unit 0") as caught:
        run_here(write_job(tmp_path, model, rows))
    assert caught.value.cause is Cause.NOT_FINITE
    assert not list(tmp_path.glob("out/calibration/[!.]*"))
    assert not list(tmp_path.glob("out/work/*/partials/*"))


def test_a_hook_that_never_fires_fails_the_job_by_name(tmp_path, model, rows, monkeypatch):
    attach = Patches.before

    def all_but_one(patches, owner, *arguments):
        if getattr(owner, "prefix", "") != "model.layers.1.self_attn.o_proj":
            attach(patches, owner, *arguments)

    monkeypatch.setattr(Patches, "before", all_but_one)
    with pytest.raises(StageError, match=r"layers\.1\.self_attn\.o_proj saw 0 tokens") as caught:
        run_here(write_job(tmp_path, model("qwen3"), rows))
    assert caught.value.cause is Cause.COUNT_MISMATCH


def test_an_argument_that_vllm_lacks_is_refused_before_the_output_is_touched(tmp_path, model, rows):
    job = write_job(tmp_path, model("qwen3"), rows, engine={"args": {"blok_size": 32}})
    with pytest.raises(StageError, match=r"no argument blok_size\. Did you mean block_size"):
        run_here(job)
    assert not (tmp_path / "out").exists()


def test_an_argument_of_the_wrong_type_is_refused(tmp_path, model, rows):
    job = write_job(tmp_path, model("qwen3"), rows, engine={"args": {"block_size": "big"}})
    with pytest.raises(StageError, match=r"engine\.args\.block_size: .* valid integer"):
        check(load_spec(job))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({}, "novel"), ({"auto_map": {"AutoConfig": "own.Config"}}, "needs model.trustRemoteCode")],
)
def test_a_model_type_that_vllm_cannot_read_is_refused_before_any_engine(
    tmp_path, rows, settings, words
):
    config = write_tiny_model(tmp_path / "source", "qwen3") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"model_type": "novel"} | settings)
    )
    with pytest.raises(StageError, match=words) as caught:
        check(load_spec(write_job(tmp_path, config.parent, rows)))
    assert caught.value.cause is Cause.INVALID_MODEL


def test_every_class_that_vllm_generates_text_with_is_taken_for_one():
    environment.configure("cpu")
    from vllm.model_executor.models import registry

    def reason(name):
        return why_not_generative(ModelConfig({"architectures": [name]}), pools=False)

    assert not any(map(reason, registry._TEXT_GENERATION_MODELS))
    assert all(map(reason, registry._REWARD_MODELS | registry._SEQUENCE_CLASSIFICATION_MODELS))


def test_a_tp_worker_that_cannot_load_the_model_says_why_and_is_not_retried(tmp_path, rows):
    model = write_tiny_model(tmp_path / "source", "qwen3", edit=breaking.without("q_norm"))
    with pytest.raises(StageError, match=r"q_norm\.weight") as caught:
        run_here(write_job(tmp_path, model, rows, parallelism={"tensorParallel": 2}))
    assert caught.value.cause is Cause.INVALID_MODEL
