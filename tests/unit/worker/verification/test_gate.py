"""The verify stage around its engines, whose results are injected."""

import json
import shlex

import pytest

from quantcal_api.outcome import Accuracy, Cause
from quantcal_worker.checkpoint.publishing import ModelFolder
from quantcal_worker.engine.failures import LoadError, NoKernelError
from quantcal_worker.errors import StageError
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.verification.measurer import Measurer
from quantcal_worker.verification.records import Measurement, Records
from tests.support.jobs import report_in
from tests.support.stored import prepare_and_merge
from tests.unit.worker.checkpoint.written import PLAIN

FP8 = {"scheme": "fp8-static", "format": "fp8", "kvCache": {}, "ignore": ["o_proj"]} | PLAIN
FOUND = Accuracy(kl=0.08, perplexity=11, base_perplexity=10, top1_agreement=0.9)
ERRORS = {"0.mlp": 3, "0.self_attn": 0.5, "1.mlp": 6, "1.self_attn": 0.5}


@pytest.fixture
def engines(monkeypatch):
    """What was loaded. An exception that is put in `raises` comes from the next checkpoint."""

    class Loaded(list):
        raises = None

    def measure(measurer):
        task = measurer.task
        loaded.append((task.subject, task.emulated))
        records = Records.open(
            task.spec, task.plan, ModelFolder.open(task.spec, task.plan).blueprint
        )
        if task.subject == "source":
            return records.write_blocks(b"")
        if error := loaded.__dict__.pop("raises", None):
            raise error
        fields = {"tensor_parallel": 1, "scales_read": 10, "failures": [], "notes": []}
        errors = {f"model.layers.{name}": error for name, error in ERRORS.items()}
        found = {"accuracy": FOUND, "draft": None, "block_errors": errors}
        return records.write_measurement(Measurement(emulated=task.emulated, **fields, **found))

    loaded = Loaded()
    monkeypatch.setattr(Measurer, "measure", measure)
    return loaded


@pytest.fixture
def run(job, quantcal, engines, tmp_path):
    def run(*flags, **verification):
        result = quantcal("run", job(quantization=FP8, verification=verification), *flags)
        report = report_in(tmp_path / "out")
        published = (tmp_path / "out/model/config.json").exists()
        assert report["checkpoint"]["published"] == published
        return result, report, published

    quantize(prepare_and_merge(job(quantization=FP8, verification={})))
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


def test_a_checkpoint_that_changed_is_measured_again_but_its_source_is_not(run, engines, tmp_path):
    run()
    (tmp_path / "out/model/model-00001-of-00001.safetensors").touch()
    run()
    assert [subject for subject, _ in engines] == ["source", "checkpoint", "checkpoint"]


def test_a_published_checkpoint_is_withdrawn_only_by_a_job_that_may_overwrite(run):
    run()
    result, report, published = run(maxKl=0.05)
    assert (result.exit_code, published) == (3, True)
    assert "an earlier job published this" in report["notes"][0]
    assert not run("--overwrite", maxKl=0.05)[2]


@pytest.mark.parametrize(
    ("most", "blocks"), [(0.05, ["1.mlp"]), (0.02, ["1.mlp", "0.mlp"]), (0, None), (1, None)]
)
def test_the_advice_ignores_the_fewest_blocks_that_would_do(run, most, blocks):
    rules = ["o_proj", *(f"model.layers.{block}" for block in blocks)] if blocks else []
    assert run(maxKl=most)[1]["advice"]["ignore"] == rules


def test_the_serve_command_has_what_was_verified_and_keeps_a_path_whole(
    job, quantcal, engines, tmp_path
):
    place = tmp_path / "it's $(here)"
    path = job(quantization=FP8, verification={}, output={"modelUri": str(place)})
    prepare_and_merge(path)
    assert quantcal("run", path).exit_code == 0
    command = report_in(tmp_path / "out")["advice"]["serve"]
    flags = ["--tensor-parallel-size", "1", "--kv-cache-dtype", "fp8"]
    assert shlex.split(command) == ["vllm", "serve", str(place), *flags]


def test_a_gpu_with_no_kernel_measures_by_the_formula_and_says_so(run, engines):
    engines.raises = NoKernelError(Cause.INVALID_MODEL, "no kernel")
    _, report, published = run(serving={})
    assert engines[1:] == [("checkpoint", None), ("checkpoint", "no kernel")]
    assert (published, report["method"]["emulated"], report["serving"]) == (True, "no kernel", None)
    assert "it was not timed: no kernel" in report["notes"]
    assert run()[1]["method"]["emulated"] is None
    assert run()[2]
    assert len(engines) == 4


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("weights were not initialized from checkpoint: {'a.weight_scale'}", "ScaleNotLoaded"),
        ("There is no module or parameter named 'a.k_scale' in Model", "ScaleNotLoaded"),
        ("There is no module or parameter named 'a.weight' in Model: {'k_scale'}", "NotServable"),
    ],
)
def test_a_checkpoint_that_vllm_refuses_is_rejected(run, engines, said, cause):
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
    run()
    other = job(quantization=FP8 | {"ignore": []}, verification={})
    assert quantcal("prepare", other, "--overwrite").exit_code == 0
    assert not list((tmp_path / "out").glob("report.*"))

    (tmp_path / "report.html").write_text("mine")
    result = quantcal("prepare", job(output={"uri": "."}))
    assert (result.exit_code, (tmp_path / "report.html").read_text()) == (2, "mine")
