"""What a plan makes of a trial's findings, which are injected here. The engine tier runs trials."""

import pytest

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.trial import Trial
from quantcal_worker.planning import trials
from quantcal_worker.stages.check import check
from tests.support.jobs import load_spec
from tests.support.models import configure

PARTS = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
SITES = {f"model.layers.{layer}.{part}": True for layer in (0, 1) for part in PARTS}
DOWN = "model.layers.1.mlp.down_proj"
WITHOUT_DOWN = {site: True for site in SITES if site != DOWN}
RENAMED = WITHOUT_DOWN | {"model.layers.1.mlp.fc2": True}


@pytest.fixture
def plan(job, model, monkeypatch):
    """Plans a job whose source loads, and whose checkpoint's trial finds what it is given."""
    configure(model, architectures=["OtherForCausalLM"])

    def with_trial(trial, **quantization):
        found = iter([Trial(dict.fromkeys(SITES, False)), trial])
        monkeypatch.setattr(trials, "run_trial", lambda *_: next(found))
        sections = {"quantization": {"scheme": "fp8-static"} | quantization}
        sections["calibration"] = {"kvCache": {"granularity": "per-tensor"}}
        return check(load_spec(job(**sections))).plan

    return with_trial


@pytest.mark.parametrize(
    ("trial", "quantization", "words"),
    [
        (Trial(SITES | {DOWN: False}), {}, f"cannot quantize {DOWN}. Add each to quantization"),
        (Trial(WITHOUT_DOWN), {}, f"has no {DOWN}. Add each to quantization.ignore"),
        (Trial(WITHOUT_DOWN), {"scheme": "fp8-dynamic"}, f"has no {DOWN}. Add each"),
        (Trial(RENAMED), {}, "as model.layers.1.mlp.fc2. Use a scheme with no static scales"),
        (Trial(SITES), {"ignore": [DOWN]}, f"would quantize {DOWN}, which the checkpoint"),
        (Trial(SITES, "KeyError: 'x'"), {}, "could not load the checkpoint: KeyError: 'x'"),
    ],
)
def test_a_mismatch_is_refused_with_what_to_do(plan, trial, quantization, words):
    with pytest.raises(StageError, match=words) as caught:
        plan(trial, **quantization)
    assert caught.value.cause is Cause.INVALID_MODEL


def test_a_name_may_differ_where_no_static_scale_is_needed(plan):
    assert plan(Trial(RENAMED), scheme="fp8-dynamic").units


def test_a_model_that_needs_a_gpu_to_be_built_is_only_noted(plan):
    notes = plan(Trial(error="AssertionError: needs CUDA", is_conclusive=False)).notes
    assert [note for note in notes if "unchecked" in note and note.endswith("needs CUDA")]


def test_a_tested_class_has_no_trial(job, monkeypatch):
    monkeypatch.setattr(trials, "run_trial", lambda *_: pytest.fail("vLLM would be imported"))
    assert check(load_spec(job(quantization={"scheme": "fp8-static"}))).plan.units


def test_the_generic_adapter_says_that_it_does_not_smooth(job, model):
    configure(model, model_type="other", architectures=["OtherForCausalLM"])
    remarks = check(load_spec(job(quantization={"scheme": "w4a16"}))).layout.plan.remarks
    assert [note for note in remarks if "generic adapter" in note and "smoothing" in note]


def test_a_kv_scale_that_vllm_would_drop_is_refused(plan):
    caches = [f"model.layers.{n}.self_attn.attn.{side}_cache" for n in (0, 1) for side in "kv"]
    assert plan(Trial(SITES | dict.fromkeys(caches, True)), kvCache={}).units
    with pytest.raises(StageError, match=f"would not load the scale of {caches[0]} and 3 more"):
        plan(Trial(SITES | dict.fromkeys(caches, False)), kvCache={})
