"""work/ keeps no prompt after a success, and whatever is damaged in it is made again."""

import os
import shutil
from types import SimpleNamespace

import pytest

from quantcal_api.stages import Stage
from quantcal_worker.verification.evaluator import Evaluator
from quantcal_worker.verification.launcher import Launcher
from quantcal_worker.workspace import usage as usage_module
from quantcal_worker.workspace.usage import UsageRecord, idle_gpu_seconds
from quantcal_worker.workspace.workspace import Workspace
from tests.support.injected import LOOSE
from tests.support.jobs import load_spec, report_in, without_lock
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static"} | PLAIN
JOB = {"quantization": FP8, "verification": LOOSE}
STRICT = JOB | {"verification": {"maxKl": 0.001}}


def private_files(out):
    found = [*out.glob("work/**/*.safetensors"), *out.glob("work/**/rows.json")]
    return [path for path in found if not path.is_relative_to(out / "work/next")]


def test_after_a_success_no_prompt_is_left_and_the_job_has_nothing_to_do(
    job, quantcal, engines, tmp_path
):
    quantcal("run", job(**STRICT, dataset={"samples": 9}))
    assert private_files(tmp_path / "out")
    assert quantcal("run", job(**JOB)).exit_code == 0
    assert not private_files(tmp_path / "out")

    done = len(engines), len(engines.calibrated)
    assert quantcal("prepare", job(**JOB)).exit_code == 0
    assert not private_files(tmp_path / "out")
    assert [quantcal("run", job(**each)).exit_code for each in (JOB, STRICT)] == [0, 3]
    assert (len(engines), len(engines.calibrated), private_files(tmp_path / "out")) == (*done, [])

    other = job(**JOB | {"quantization": FP8 | {"format": "fp8"}})
    assert quantcal("run", other, "--overwrite").exit_code == 0
    assert (len(engines.calibrated), private_files(tmp_path / "out")) == (done[1], [])


@pytest.mark.parametrize(
    "sections",
    [{}, {"quantization": FP8}, JOB | {"output": {"modelUri": "elsewhere"}}],
    ids=["artifacts", "unverified", "another folder"],
)
def test_any_success_removes_the_prompts_of_a_rejected_job(
    job, quantcal, engines, tmp_path, sections
):
    assert quantcal("run", job(**STRICT)).exit_code == 3
    assert private_files(tmp_path / "out")
    assert quantcal("run", job(**sections)).exit_code == 0
    assert not private_files(tmp_path / "out")


@pytest.mark.parametrize("form", ["compressed-tensors", "fp8"], ids=["the old job", "a third"])
def test_a_success_removes_the_prompts_of_a_rejected_replacement(
    job, quantcal, engines, tmp_path, form
):
    quantcal("run", job(**JOB))
    assert quantcal("run", job(**STRICT, dataset={"samples": 9}), "--overwrite").exit_code == 3
    path = job(**JOB | {"quantization": FP8 | {"format": form}})
    assert (quantcal("run", path, "--overwrite").exit_code, private_files(tmp_path / "out")) == (
        0,
        [],
    )


def test_damaged_artifacts_of_a_finished_job_are_made_again_with_overwrite(
    job, quantcal, engines, tmp_path
):
    quantcal("run", path := job(**JOB))
    manifest = tmp_path / "out/calibration/manifest.json"
    sound = manifest.read_bytes()
    manifest.write_bytes(b"")
    assert (quantcal("run", path, "--overwrite").exit_code, manifest.read_bytes()) == (0, sound)


def test_kept_work_saves_loading_the_source_for_another_scheme(job, quantcal, engines, tmp_path):
    output = {"keepWork": True, "overwrite": True}
    for form in ("compressed-tensors", "fp8"):
        quantcal("run", job(**JOB | {"quantization": FP8 | {"format": form}}, output=output))
    assert [subject for subject, _ in engines] == ["source", "checkpoint", "checkpoint"]
    assert list(tmp_path.glob("out/work/*/units/*"))


def test_the_work_of_another_job_in_the_same_output_is_left(job, quantcal, engines, tmp_path):
    elsewhere = {"modelUri": "m", "calibrationUri": "c"}
    quantcal("prepare", job(**JOB, dataset={"samples": 9}, output=elsewhere))
    theirs = private_files(tmp_path / "out")
    assert quantcal("run", job(**JOB)).exit_code == 0
    assert private_files(tmp_path / "out") == theirs != []


def zeroed_end(content):
    return content[: -len(content) // 8].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(
            (pattern, lambda _: b"")
            for pattern in (
                *("*/partials/*", "*/units/*", "*/usage/*", "*/plan-*", "*/receipts/*/*"),
                *(
                    "*/verification/*/*.json",
                    "*/verification/*/*",
                    "sources/*",
                ),
                *("next/model/*", "next/calibration/[!.]*", "next/*/.quantcal-*", "next/report.*"),
            )
        ),
        ("next/model/*.safetensors", zeroed_end),
    ],
)
def test_damage_under_work_is_mended_by_the_next_run(
    job, quantcal, engines, tmp_path, pattern, damage
):
    out = tmp_path / "out"
    quantcal("run", job(quantization=FP8, dataset={"samples": 3}))
    assert quantcal("run", job(**STRICT), "--overwrite").exit_code == 3
    sound = without_lock(out / "work/next/model")
    files = list(out.glob(f"work/{pattern}"))
    assert files
    for file in files:
        file.write_bytes(damage(file.read_bytes()))
    result = quantcal("run", job(**JOB), "--overwrite")
    assert result.exit_code == 0, result.stderr
    assert without_lock(out / "model").items() > sound.items()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda content: content[:-1], zeroed_end],
    ids=["empty", "short", "zeros"],
)
def test_only_the_unit_whose_result_is_damaged_is_run_again(
    job, quantcal, engines, tmp_path, damage
):
    prepare_and_merge(path := job(quantization=FP8))
    manifest = tmp_path / "out/calibration/manifest.json"
    sound = manifest.read_bytes()
    manifest.unlink()
    partial = next(tmp_path.glob("out/work/*/partials/000002.safetensors"))
    partial.write_bytes(damage(partial.read_bytes()))
    assert quantcal("run", path).exit_code == 0
    assert (engines.calibrated, manifest.read_bytes()) == ([2], sound)


def test_verify_alone_gets_back_the_rows_that_were_cleaned_up(job, quantcal, engines, tmp_path):
    quantcal("run", path := job(**JOB))
    shutil.rmtree(next(tmp_path.glob("out/work/*/verification")))
    assert quantcal("verify", path).exit_code == 0
    assert (len(engines), private_files(tmp_path / "out")) == (4, [])


def test_prepare_makes_the_folder_that_workers_running_as_root_write_to(job, quantcal, tmp_path):
    assert quantcal("prepare", job(**JOB)).exit_code == 0
    assert [path.is_dir() for path in tmp_path.glob("out/work/*/partials")] == [True]


def test_the_time_of_a_stage_that_fails_is_recorded(job):
    usage = Workspace(load_spec(job())).work("f").usage
    with pytest.raises(ZeroDivisionError), usage.metered(Stage.CALIBRATE, 8):
        _ = 1 / 0
    assert [usage.gpus for usage in usage.records(None)] == [8]


def test_idle_gpu_seconds_are_those_held_less_those_at_work(job, monkeypatch):
    usage, clock = Workspace(load_spec(job())).work("f").usage, SimpleNamespace(now=0)
    monkeypatch.setattr(usage_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with usage.metered(Stage.VERIFY, 8, "recipe"):
        clock.now += 100
        with usage.busy(Stage.VERIFY, 4, "recipe"):
            clock.now += 20
    assert idle_gpu_seconds(usage.records("recipe")) == 8 * 100 + 4 * 20
    released = UsageRecord(stage=Stage.VERIFY, gpus=8, seconds=5)
    assert idle_gpu_seconds([*usage.records("recipe"), released]) is None


def test_a_job_that_ran_with_a_ray_address_is_found_by_every_stage(
    job, quantcal, engines, monkeypatch
):
    monkeypatch.setattr(Launcher, "launch", lambda _, task: Evaluator(task).measure())
    monkeypatch.setattr(os, "environ", os.environ.copy())
    path, address = job(**JOB, engine={"device": "auto"}), ["--ray-address", "127.0.0.1:1"]
    for command in (["run", *address], ["calibrate", *address], ["merge"], ["verify", *address]):
        result = quantcal(*command, path)
        assert result.exit_code == 0, result.stderr
    assert report_in(path.parent / "out")["method"]["device"] == "cuda"
