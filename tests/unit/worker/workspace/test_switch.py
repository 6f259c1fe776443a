"""Finished results outlive a replacement that fails, and give way whole to one that succeeds."""

import json
import shutil

import pytest

from quantcal_api.spec import Storage
from quantcal_worker.checkpoint.writer import Writer
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages import verify as verify_stage
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.publish import publish
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.storage import Folder
from quantcal_worker.storage.local import Local
from quantcal_worker.workspace.output_dir import OutputDir
from tests.support.injected import LOOSE
from tests.support.jobs import contents, load_spec, report_in, without_lock
from tests.support.killing import (
    Killed,
    kill_at_each_step,
    kill_in_switch,
    visible,
)
from tests.support.models import write_tiny_model
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

OLD = {"quantization": {"scheme": "fp8-static", "kvCache": {}} | PLAIN, "verification": LOOSE}
NEW = {
    "quantization": {"scheme": "int8-dynamic"} | PLAIN,
    "verification": LOOSE,
    "dataset": {"samples": 9},
}
REJECTED = NEW | {"verification": {"maxKl": 0.001}}


@pytest.fixture
def out(job, quantcal, engines, tmp_path):
    assert quantcal("run", job(**OLD)).exit_code == 0
    return tmp_path / "out"


def seen(out):
    return visible(Folder.open(str(out), Storage()))


def test_a_rejected_replacement_changes_nothing_and_another_limit_needs_no_engine(
    job, quantcal, engines, out
):
    before, report = seen(out), (out / "report.json").read_bytes()
    result = quantcal("run", job(**REJECTED), "--overwrite")
    assert (result.exit_code, seen(out), (out / "report.json").read_bytes()) == (3, before, report)
    assert f"{out}/work/next/report.html" in result.stdout
    staged = report_in(out / "work/next")
    assert (staged["passed"], staged["checkpoint"]["published"]) == (False, False)
    assert json.loads(quantcal("plan", job(**NEW), "--json", "--overwrite").stdout)["replaces"]

    loaded = len(engines)
    assert quantcal("run", job(**NEW), "--overwrite").exit_code == 0
    report = report_in(out)
    assert (report["checkpoint"]["scheme"], report["calibration"]["samples"]) == ("int8-dynamic", 9)
    assert report["checkpoint"]["uri"] == str(out / "model")
    assert report["calibration"]["uri"] == str(out / "calibration")
    assert (len(engines), (out / "work/next").exists()) == (loaded, False)


def test_a_replacement_is_what_a_first_run_writes_and_keeps_the_users_files(job, quantcal, out):
    (out / "model/notes.txt").write_text("mine")
    assert quantcal("run", job(**NEW), "--overwrite").exit_code == 0
    assert quantcal("run", job(**NEW, output={"uri": "first"})).exit_code == 0
    assert seen(out) == seen(out.with_name("first")) | {"model/notes.txt": b"mine"}


def test_a_replacement_that_crashes_changes_nothing_and_the_old_job_still_stands(
    job, quantcal, engines, out, monkeypatch
):
    before = seen(out)
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "finish", lambda _: 1 / 0)
        assert quantcal("run", job(**NEW), "--overwrite").exit_code == 1
    assert seen(out) == before
    assert quantcal("run", job(**OLD)).exit_code == 0
    assert (seen(out), len(engines)) == (before, 2)
    calibrated = len(engines.calibrated)
    assert quantcal("run", job(**NEW), "--overwrite").exit_code == 0
    assert len(engines.calibrated) == calibrated


def test_a_kill_at_each_step_leaves_one_checkpoint_or_none_and_the_next_run_finishes(
    job, quantcal, out, monkeypatch, tmp_path
):
    old, published = seen(out), []
    with monkeypatch.context() as patch:
        patch.setattr(verify_stage, "publish", lambda *arguments: published.extend(arguments))
        quantcal("run", job(**NEW), "--overwrite")
    ready = shutil.copytree(out, tmp_path / "ready")
    publish(*published)
    new = seen(out)
    assert new["model/config.json"] != old["model/config.json"]

    def restore():
        shutil.rmtree(out)
        shutil.copytree(ready, out)

    kill_at_each_step(monkeypatch, Local, published, restore, lambda: seen(out), old, new)


@pytest.mark.parametrize(
    ("step", "sections"), [(1, NEW), (9, NEW), (9, {"model": {"uri": "nowhere"}})]
)
def test_any_next_run_finishes_a_killed_switch(
    job, quantcal, engines, out, monkeypatch, step, sections
):
    kill(quantcal, monkeypatch, step, job(**NEW))
    result = quantcal("run", job(**sections))
    assert result.exit_code == (0 if sections is NEW else 2), result.stderr
    assert "int-quantized" in (out / "model/config.json").read_text()
    assert quantcal("verify", job(**NEW)).exit_code == 0
    assert len(engines) == 4


def kill(quantcal, monkeypatch, step, path):
    with monkeypatch.context() as patch:
        kill_in_switch(patch, Local, step)
        with pytest.raises(Killed):
            quantcal("run", path, "--overwrite")


@pytest.mark.parametrize("step", [2, 9])
def test_a_killed_switch_whose_staged_files_were_deleted_publishes_no_mixture(
    job, quantcal, out, monkeypatch, step
):
    before = seen(out)
    kill(quantcal, monkeypatch, step, job(**NEW))
    shutil.rmtree(out / "work")
    assert quantcal("prepare", job(**OLD)).exit_code == 0
    assert seen(out) == before if step == 2 else not without_lock(out / "model")
    assert (quantcal("run", job(**OLD)).exit_code, seen(out)) == (0, before)


def test_a_job_that_shares_only_the_model_folder_finishes_its_switch(
    job, quantcal, engines, tmp_path, monkeypatch
):
    def placed(sections, uri):
        return job(**sections, output={"uri": uri, "modelUri": "served"})

    quantcal("run", placed(OLD, "first"))
    kill(quantcal, monkeypatch, 1, placed(NEW, "second"))
    rejected = OLD | {"verification": REJECTED["verification"]}
    assert quantcal("run", placed(rejected, "third"), "--overwrite").exit_code == 3
    assert "int-quantized" in (tmp_path / "served/config.json").read_text()
    assert quantcal("run", placed(NEW, "second")).exit_code == 0


def test_a_writer_that_marks_the_switch_after_another_has_finished_it_loses_nothing(
    job, quantcal, out, monkeypatch
):
    marks, write_lock = [], OutputDir.write_lock

    def noted(output_dir, lock):
        if lock.switch:
            marks.append((output_dir, lock))
        write_lock(output_dir, lock)

    monkeypatch.setattr(OutputDir, "write_lock", noted)
    quantcal("run", job(**NEW), "--overwrite")
    new = seen(out)
    write_lock(*marks[0])
    assert (quantcal("run", job(**NEW)).exit_code, seen(out)) == (0, new)


def test_nothing_that_a_loader_reads_is_left_of_a_model_that_no_job_wrote(
    job, quantcal, engines, tmp_path
):
    folder = write_tiny_model(tmp_path / "out/model", "llama")
    for name in ("chat_template.jinja", "tokenizer.json", "hf_quant_config.json", "README.md"):
        (folder / name).write_text("theirs")
    assert quantcal("run", job(**NEW), "--overwrite").exit_code == 0
    assert [name for name, data in contents(folder).items() if data == b"theirs"] == ["README.md"]
    assert not (folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    "sections", [{"dataset": NEW["dataset"]}, NEW | {"verification": {"enabled": False}}]
)
def test_a_staged_replacement_gives_no_other_job_leave_to_overwrite(job, quantcal, out, sections):
    before = seen(out)
    quantcal("run", job(**REJECTED), "--overwrite")
    assert (quantcal("run", job(**sections)).exit_code, seen(out)) == (2, before)


def test_artifacts_that_a_later_job_reuses_are_no_longer_free(job, quantcal, engines):
    quantcal("run", job(**REJECTED))
    assert quantcal("run", job(**NEW, calibration={"from": "out/calibration"})).exit_code == 0
    assert "output.overwrite" in quantcal("prepare", job()).stderr


def test_folders_with_uris_of_their_own_are_switched_too(job, quantcal, engines, tmp_path):
    output = {"modelUri": "served", "calibrationUri": "statistics", "overwrite": True}
    quantcal("run", job(**OLD, output=output))
    before = contents(tmp_path / "served"), contents(tmp_path / "statistics")
    assert quantcal("run", job(**REJECTED, output=output)).exit_code == 3
    assert (contents(tmp_path / "served"), contents(tmp_path / "statistics")) == before
    assert quantcal("run", job(**NEW, output=output)).exit_code == 0
    assert "int-quantized" in (tmp_path / "served/config.json").read_text()
    assert not list(tmp_path.glob("*/.quantcal-next"))


def test_a_rejected_checkpoint_is_replaced_without_overwrite(job, quantcal, engines, tmp_path):
    assert quantcal("run", job(**REJECTED)).exit_code == 3
    assert quantcal("run", job(**OLD)).exit_code == 0
    assert report_in(tmp_path / "out")["checkpoint"]["scheme"] == "fp8-static"


def test_artifacts_that_a_job_succeeded_with_are_not_freed_by_a_rejection(job, quantcal, engines):
    prepare_and_merge(job(**REJECTED))
    assert quantcal("run", job(dataset=NEW["dataset"])).exit_code == 0
    assert quantcal("run", job(**REJECTED)).exit_code == 3
    assert "output.overwrite" in quantcal("run", job(**OLD)).stderr


def test_a_writer_whose_files_were_switched_in_meanwhile_ends_well(job, out, monkeypatch):
    sections = {
        "quantization": NEW["quantization"] | {"parallelism": 2},
        "output": {"overwrite": True},
    }
    spec, finish = prepare_and_merge(job(**sections)), Writer.finish

    def overtaken(writer):
        monkeypatch.setattr(Writer, "finish", finish)
        quantize(spec, 1)
        finish(writer)

    monkeypatch.setattr(Writer, "finish", overtaken)
    quantize(spec, 0)
    assert "int-quantized" in (out / "model/config.json").read_text()
    assert not (out / "work/next").exists()


def test_a_replacement_that_a_later_one_took_over_never_moves_in(job, out):
    first = prepare_and_merge(job(quantization=NEW["quantization"], output={"overwrite": True}))
    before = seen(out)
    prepare(
        load_spec(job(quantization={"scheme": "fp8-dynamic"} | PLAIN, output={"overwrite": True}))
    )
    with pytest.raises(StageError, match="another job has taken over"):
        quantize(first)
    assert seen(out) == before
