"""An output belongs to one run, and another job needs output.overwrite to replace it."""

import json
import shutil

import pytest

from quantcal_api.spec import Storage
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.storage import Folder
from quantcal_worker.workspace.output_dir import OutputDir, OutputLock
from tests.support.jobs import LENGTHS, contents
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge

FP8 = {"scheme": "fp8-static"}


@pytest.fixture
def finished(job, tmp_path):
    quantize(prepare_and_merge(job(quantization=FP8)))
    return tmp_path / "out"


def snapshot(folder):
    files = [path for name in ("calibration", "model") for path in (folder / name).iterdir()]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_the_same_job_again_changes_nothing_and_starts_no_engine(quantcal, job, finished, flags):
    before = snapshot(finished)
    result = quantcal("run", job(quantization=FP8, parallelism={"dataParallel": 2}), *flags)
    assert result.exit_code == 0, result.output
    assert "Calibration is already stored" in result.stderr
    assert snapshot(finished) == before


@pytest.mark.parametrize(
    ("change", "sections"),
    [
        (lambda model, rows: write_token_rows(rows, LENGTHS, seed=1), {}),
        (lambda model, rows: write_tiny_model(model, "qwen3", seed=1), {}),
        (None, {"engine": {"dtype": "bfloat16"}}),
        (None, {"calibration": {"kvCache": {"granularity": "per-head"}}}),
        (None, {"quantization": FP8 | {"format": "fp8"}}),
    ],
)
def test_a_different_job_is_refused(quantcal, job, model, rows, finished, change, sections):
    before = snapshot(finished)
    if change:
        change(model, rows)
    result = quantcal("run", job(**{"quantization": FP8} | sections))
    assert result.exit_code == 2
    assert "output.overwrite" in result.stderr
    assert snapshot(finished) == before


def test_overwriting_with_other_data_neither_uses_nor_touches_the_old_results(
    quantcal, job, rows, finished
):
    (finished / "model" / "notes.txt").write_text("mine")
    write_token_rows(rows, LENGTHS, seed=1)
    before = snapshot(finished)
    assert quantcal("prepare", job(quantization=FP8), "--overwrite").exit_code == 0
    assert "5 of 5 units have no result" in quantcal("merge", job(quantization=FP8)).stderr
    assert snapshot(finished) == before


def test_overwriting_only_the_format_keeps_the_calibration(quantcal, job, finished):
    before = contents(finished / "calibration")
    result = quantcal("run", job(quantization=FP8 | {"format": "fp8"}), "--overwrite")
    assert result.exit_code == 0, result.output
    assert contents(finished / "calibration") == before
    assert '"quant_method": "fp8"' in (finished / "model" / "config.json").read_text()


def test_a_folder_of_someone_elses_files_is_refused(quantcal, job, tmp_path):
    served = write_tiny_model(tmp_path / "served", "llama")
    before = contents(served)
    result = quantcal("run", job(quantization=FP8, output={"modelUri": "served"}))
    assert result.exit_code == 2
    assert "files that no job wrote, such as config.json" in result.stderr
    assert contents(served) == before
    assert not (tmp_path / "out").exists()


def test_a_job_whose_output_was_taken_over_writes_nothing_more(quantcal, job, tmp_path):
    first = prepare_and_merge(job(quantization=FP8))
    quantcal("prepare", job(quantization=FP8 | {"format": "fp8"}), "--overwrite")
    with pytest.raises(StageError, match="another job has taken over"):
        quantize(first)
    assert not list(tmp_path.glob("out/model/[!.]*"))


def test_a_model_that_changes_between_stages_is_refused(job, model):
    spec = prepare_and_merge(job(quantization=FP8))
    write_tiny_model(model, "qwen3", seed=1)
    with pytest.raises(StageError, match="has changed since the job was planned"):
        quantize(spec)


@pytest.mark.parametrize("stage", ["calibrate", "merge", "quantize"])
def test_a_stage_before_prepare_says_so(quantcal, job, stage):
    result = quantcal(stage, job(quantization=FP8))
    assert result.exit_code == 2
    assert "run `quantcal prepare` first" in result.stderr


def test_an_edited_artifact_never_reaches_a_checkpoint(job, tmp_path):
    spec = prepare_and_merge(job(quantization=FP8))
    (tmp_path / "out/calibration/activation_stats.json").write_text("{}")
    with pytest.raises(StageError, match=r"activation_stats\.json is missing or was edited"):
        quantize(spec)


def test_the_plan_says_whether_a_gpu_is_still_needed(quantcal, job, rows, finished):
    def calibrated():
        path = job(quantization=FP8, output={"overwrite": True})
        return json.loads(quantcal("plan", path, "--json").stdout)["calibrated"]

    assert calibrated()
    shutil.rmtree(finished / "work")
    assert calibrated()
    write_token_rows(rows, LENGTHS, seed=1)
    assert not calibrated()


@pytest.mark.parametrize(
    ("recipe", "files", "is_complete", "kept"),
    [
        ("same", ["a.safetensors"], False, True),
        ("same", ["b.safetensors"], True, True),
        ("same", ["b.safetensors"], False, False),
        ("other", ["a.safetensors"], True, False),
    ],
)
def test_a_run_knows_beforehand_whether_its_files_will_stay(
    tmp_path, recipe, files, is_complete, kept
):
    output_dir = OutputDir(Folder.open(str(tmp_path), Storage()), "model")
    old = OutputLock(fingerprint="f", recipe="same", files=["a.safetensors"])
    output_dir.write_lock(old)
    (tmp_path / "a.safetensors").touch()
    if is_complete:
        (tmp_path / "config.json").touch()
    new = old.replace(recipe=recipe, files=files)
    assert output_dir.keeps_files(new) is kept
    output_dir.acquire(new, overwrite=True)
    assert (tmp_path / "a.safetensors").exists() is kept
