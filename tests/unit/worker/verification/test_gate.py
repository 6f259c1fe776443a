"""The verify stage around its engines, whose results are injected."""

import json
import os

import pytest
import torch

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.engine.failures import LoadError, NoKernelError
from quantcal_worker.stages import pipeline
from quantcal_worker.stages.quantize import quantize
from tests.support.injected import LOOSE
from tests.support.jobs import report_in
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static", "format": "fp8", "kvCache": {}, "ignore": ["o_proj"]} | PLAIN


@pytest.fixture
def run(job, quantcal, engines, tmp_path):
    def run(*flags, **verification):
        result = quantcal("run", job(quantization=FP8, verification=LOOSE | verification), *flags)
        report = report_in(tmp_path / "out")
        published = (tmp_path / "out/model/config.json").exists()
        assert report["checkpoint"]["published"] == published
        return result, report, published

    quantize(prepare_and_merge(job(quantization=FP8, verification=LOOSE)))
    return run


@pytest.mark.parametrize(
    ("limits", "cause", "words"),
    [
        ({"maxKl": 0.05}, "KlTooHigh", "is 0.08, above verification.maxKl of 0.05"),
        (
            {"maxPerplexityIncrease": 0.02},
            "PerplexityTooHigh",
            "10 to 11, an increase of 0.1, above",
        ),
    ],
)
def test_past_a_limit_all_is_kept_and_nothing_is_published(
    run, quantcal, tmp_path, limits, cause, words
):
    result, report, published = run(**limits)
    assert (result.exit_code, report["passed"], published) == (3, False, False)
    assert words in result.stderr
    assert (tmp_path / "out/report.html").exists()
    assert (tmp_path / "out/model/model-00001-of-00001.safetensors").exists()

    quantcal("verify", tmp_path / "job.yaml", "--outcome-file", tmp_path / "outcome")
    outcome = json.loads((tmp_path / "outcome").read_text())
    assert (outcome["failure"]["cause"], outcome["accuracy"]["kl"]) == (cause, 0.08)


def test_another_limit_is_applied_with_no_engine(run, engines, quantcal, tmp_path):
    assert not json.loads(quantcal("plan", tmp_path / "job.yaml", "--json").stdout)["measured"]
    run(maxKl=0.05)
    assert json.loads(quantcal("plan", tmp_path / "job.yaml", "--json").stdout)["measured"]
    result, report, published = run(maxKl=0.08)
    assert (result.exit_code, report["passed"], published) == (0, True, True)
    assert engines == [("source", None), ("checkpoint", None)]
    assert (report["kl"], report["perplexity"], report["basePerplexity"]) == (0.08, 11, 10)
    assert [stage["stage"] for stage in report["stages"]] == ["merge", "quantize", "verify"]


def test_a_checkpoint_that_was_only_touched_is_not_measured_again(run, engines, tmp_path):
    run()
    (tmp_path / "out/model/model-00001-of-00001.safetensors").touch()
    assert run()[0].exit_code == 0
    assert [subject for subject, _ in engines] == ["source", "checkpoint"]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_stricter_limit_fails_with_no_engine_and_withdraws_nothing(run, engines, flags):
    run()
    result, report, published = run(*flags, maxKl=0.05)
    assert (result.exit_code, published, len(engines)) == (3, True, 2)
    assert "an earlier job published this" in report["notes"][0]


def test_only_a_checkpoint_over_a_limit_is_advised_to_search(run):
    advised = [run(maxKl=most)[1]["advice"]["search"] for most in (0.05, 1)]
    assert advised == [{"candidates": ["unquantized"], "maxSize": None}, None]


def test_a_checkpoint_that_has_no_kernel_fails(run, engines):
    engines.raises = NoKernelError(Cause.INVALID_MODEL, "no kernel")
    result, report, published = run()
    assert (result.exit_code, published, report["served"]) == (3, False, False)
    assert report["failures"][0]["cause"] == "NotServable"
    assert "no kernel" in result.stderr
    assert "verification.allowEmulation" in result.stderr


def test_allowed_emulation_is_published_as_not_served(run, engines, quantcal, tmp_path):
    engines.raises = NoKernelError(Cause.INVALID_MODEL, "no kernel")
    _, report, published = run(serving={}, allowEmulation=True)
    assert engines[1:] == [("checkpoint", None), ("checkpoint", "no kernel")]
    assert (published, report["method"]["emulated"], report["serving"]) == (True, "no kernel", None)
    assert "the checkpoint was not timed: no kernel" in report["notes"]
    quantcal("verify", tmp_path / "job.yaml", "--outcome-file", tmp_path / "outcome")
    assert json.loads((tmp_path / "outcome").read_text())["accuracy"]["served"] is False
    assert (report["served"], len(engines)) == (False, 3)
    assert run()[1]["served"] is True


def test_emulation_that_the_plan_announced_needs_no_permission(job, quantcal, engines, tmp_path):
    path = job(
        quantization={"scheme": "int8-static", "format": "ascend"} | PLAIN, verification=LOOSE
    )
    assert "is emulated, and not served: vLLM has no loader" in quantcal("plan", path).stdout
    assert quantcal("run", path).exit_code == 0
    assert report_in(tmp_path / "out")["served"] is False


@pytest.mark.parametrize(
    ("capability", "scheme", "allowed", "code"),
    [
        (80, "fp8-static", False, 3),
        (80, "fp8-static", True, 0),
        (89, "fp8-static", False, 0),
        (80, "w4a16", False, 0),
    ],
)
def test_a_gpu_without_fp8_ends_the_job_before_it_calibrates(
    job, quantcal, engines, monkeypatch, capability, scheme, allowed, code
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(capability, 10))
    monkeypatch.setattr(pipeline, "gpu_memory_here", lambda: "80Gi")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    verification = LOOSE | {"allowEmulation": allowed}
    sections = {"quantization": {"scheme": scheme} | PLAIN, "verification": verification}
    result = quantcal("run", job(engine={"device": "cuda"}, **sections))
    assert (result.exit_code, bool(engines.calibrated)) == (code, not code), result.stderr
    assert ("has no FP8 arithmetic" in result.stderr) == bool(code)


def test_a_checkpoint_that_vllm_refuses_is_rejected(run, engines):
    for said, cause in {
        "weights were not initialized from checkpoint: {'a.weight_scale'}": "ScaleNotLoaded",
        "There is no module or parameter named 'a.k_scale' in Model": "ScaleNotLoaded",
        "There is no module or parameter named 'a.weight' in Model: {'k_scale'}": "NotServable",
    }.items():
        engines.raises = LoadError(Cause.INVALID_MODEL, said)
        result, report, published = run()
        assert (result.exit_code, report["failures"][0]["cause"], published) == (3, cause, False)


def test_an_engine_that_will_not_start_withdraws_nothing(run, engines):
    run()
    engines.raises = LoadError(Cause.INVALID_MODEL, "a bad argument")
    result, _, published = run("--overwrite", dataset={"samples": 2})
    assert (result.exit_code, published) == (3, True)


def test_an_edited_config_is_not_called_passed(run, tmp_path):
    run()
    config = tmp_path / "out/model/config.json"
    verified = config.read_text()
    config.write_text("{}")
    result, report, _ = run()
    assert (result.exit_code, report["passed"], config.read_text()) == (3, False, "{}")
    assert (run("--overwrite")[0].exit_code, config.read_text()) == (0, verified)


def test_a_fault_is_no_verdict(run, quantcal, engines, tmp_path):
    engines.raises = StageError(Cause.WORKER_FAULT, "a GPU fell off the bus")
    assert quantcal("verify", tmp_path / "job.yaml").exit_code == 1
    assert not (tmp_path / "out/report.json").exists()
    assert run()[2]


def test_a_job_that_verifies_nothing_still_has_a_report(job, quantcal, tmp_path):
    prepare_and_merge(job(quantization=FP8))
    assert not (tmp_path / "out/report.json").exists()
    for sections, first_line in (
        ({"quantization": FP8}, "Verdict:    not verified"),
        ({}, "Artif"),
    ):
        assert quantcal("run", job(**sections)).stdout.startswith(first_line)
        report = report_in(tmp_path / "out")
        assert (report["passed"], bool(report["checkpoint"])) == (None, bool(sections))


def test_a_report_never_outlives_its_results_nor_replaces_a_users_file(
    run, job, quantcal, tmp_path
):
    run(maxKl=0.01)
    other = job(quantization=FP8 | {"ignore": []}, verification={})
    assert quantcal("prepare", other).exit_code == 0
    assert not list((tmp_path / "out").glob("report.*"))

    (tmp_path / "report.html").write_text("mine")
    result = quantcal("prepare", job(output={"uri": "."}))
    assert (result.exit_code, (tmp_path / "report.html").read_text()) == (2, "mine")
