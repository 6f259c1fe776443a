"""A model is known by its content, which is read once."""

import hashlib
import json
import os
import shutil

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.model.origin import FolderOrigin
from quantcal_worker.planning import units
from quantcal_worker.quantization import layout
from quantcal_worker.stages.check import check
from quantcal_worker.stages.prepare import prepare_again
from quantcal_worker.stages.quantize import quantize
from quantcal_worker.workspace.context import JobContext
from tests.support.injected import LOOSE
from tests.support.jobs import LENGTHS, artifact, load_spec, without_lock
from tests.support.models import write_tiny_model
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge
from tests.support.written import PLAIN

FP8 = {"scheme": "fp8-static"} | PLAIN
WEIGHTS = "model.safetensors"


def change_one_bit(folder):
    """The size and the mtime stay, and the bit is in none of the signature's samples."""
    status, content = (folder / WEIGHTS).stat(), bytearray((folder / WEIGHTS).read_bytes())
    content[-2] ^= 1
    (folder / WEIGHTS).write_bytes(content)
    os.utime(folder / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def reads(monkeypatch):
    names, sha256 = [], FolderOrigin.sha256
    monkeypatch.setattr(
        FolderOrigin, "sha256", lambda s, name: names.append(name) or sha256(s, name)
    )
    return names


def test_one_changed_bit_makes_another_model_and_a_new_mtime_does_not(job, model, tmp_path):
    def plan(folder):
        return check(load_spec(job(quantization=FP8, model={"uri": str(folder)}))).plan

    (model / "LICENSE").write_text("yours")
    first = plan(model)
    assert (
        first.source_files[WEIGHTS].sha256
        == hashlib.sha256((model / WEIGHTS).read_bytes()).hexdigest()
    )
    copy = plan(shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile))
    assert (copy.fingerprint, copy.recipe) == (first.fingerprint, first.recipe)
    change_one_bit(model)
    assert plan(model).model_signature == first.model_signature
    assert plan(model).fingerprint != first.fingerprint


def test_the_weights_are_read_once_even_by_a_pod_with_an_empty_cache(
    job, quantcal, engines, reads, tmp_path
):
    path = job(quantization=FP8, verification=LOOSE)
    for command in ("plan", "run", "run"):
        assert quantcal(command, path).exit_code == 0
    shutil.rmtree(tmp_path / "cache")
    assert quantcal("run", path).exit_code == 0
    assert reads == [WEIGHTS]


def test_between_stages_a_touch_is_harmless_and_a_changed_bit_is_refused(job, model):
    spec = prepare_and_merge(job(quantization=FP8))
    os.utime(model / WEIGHTS)
    quantize(spec)
    change_one_bit(model)
    with pytest.raises(StageError, match="has changed since the job was planned"):
        quantize(spec)


def test_statistics_are_not_reused_for_weights_that_differ_in_one_bit(job, model, reusing, refusal):
    prepare_and_merge(job(quantization=FP8 | {"kvCache": {}}))
    change_one_bit(model)
    assert "the weight files differ" in refusal(reusing("out/calibration"))


def as_format_1_stored_it(spec, out):
    """Renames a finished run by the formulas of that version, which are restated here."""

    def digest(*parts):
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def plain(model):
        return model.model_dump(mode="json", exclude_defaults=True)

    job = check(spec)
    plan, files = job.plan, job.source.origin.files
    stamps = {name: (file.size, file.version) for name, file in files.items()}
    identity = digest(job.source.config.document, {WEIGHTS: stamps[WEIGHTS]})
    fingerprint = digest(identity, plan.tokens, plain(plan.engine), list(map(plain, plan.units)))
    side_files = {name: stamps[name] for name in ("LICENSE", "prod.env")}
    calibration = plain(spec.calibration)
    recipes = {
        "calibration": digest(calibration),
        "model": digest(calibration, plain(spec.quantization), side_files),
    }
    for kind, recipe in recipes.items():
        path = out / kind / f".quantcal-{kind}.json"
        listed = json.loads(path.read_text())["files"] + (["prod.env"] if kind == "model" else [])
        path.write_text(
            json.dumps(
                {"formatVersion": 1, "fingerprint": fingerprint, "recipe": recipe, "files": listed}
            )
        )
    (out / "model/prod.env").write_text("private")
    manifest = artifact(out, "manifest.json") | {
        "fingerprint": fingerprint,
        "modelIdentity": identity,
    }
    del manifest["modelWeights"]
    (out / "calibration/manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(out / "work")


@pytest.fixture
def released(job, quantcal, engines, model, tmp_path):
    (model / "LICENSE").write_text("yours")
    (model / "prod.env").write_text("private")
    quantcal("run", path := job(quantization=FP8, verification=LOOSE))
    as_format_1_stored_it(load_spec(path), tmp_path / "out")
    engines.clear()
    engines.calibrated.clear()
    return path


def test_results_of_format_1_are_their_jobs_and_are_then_known_by_content(
    released, quantcal, engines, model, tmp_path
):
    before = without_lock(tmp_path / "out/model")
    result = quantcal("run", released)
    assert (result.exit_code, engines.calibrated) == (0, []), result.stderr
    assert "was published with prod.env" in result.stderr
    os.utime(model / WEIGHTS)
    os.utime(model / "LICENSE")
    assert quantcal("run", released).exit_code == 0
    assert (without_lock(tmp_path / "out/model"), len(engines)) == (before, 2)
    change_one_bit(model)
    assert "another model" in quantcal("run", released).stderr


def test_results_of_format_1_keep_their_units_where_today_would_cut_others(
    job, quantcal, engines, rows, model, tmp_path, monkeypatch
):
    for name in ("LICENSE", "prod.env"):
        (model / name).write_text("text")
    write_token_rows(rows, [64] * 40)
    path = job(quantization=FP8, dataset={"samples": 40}, calibration={"collect": "all"})
    monkeypatch.setattr(units, "_ENOUGH_MOMENT_TOKENS", 100)
    today = check(load_spec(path)).plan.units
    assert (len(today), today[0].moment_stride) == (40, 9)
    with monkeypatch.context() as release:
        release.setattr(units, "_batches_per_unit", lambda _: 4)
        release.setattr(units, "with_stride", list)
        assert quantcal("run", path).exit_code == 0
        as_format_1_stored_it(load_spec(path), tmp_path / "out")
    engines.calibrated.clear()
    for _ in ("recognized", "known by its alias"):
        result = quantcal("run", path)
        assert (result.exit_code, engines.calibrated) == (0, []), result.stderr
        kept = check(load_spec(path)).plan.units
        assert [len(unit.batches) for unit in kept] == [4] * 8 + [1] * 8
        assert {unit.moment_stride for unit in kept} == {1}


def test_results_of_format_1_are_not_taken_for_another_model_with_the_same_mtime(
    released, quantcal, model
):
    status = (model / WEIGHTS).stat()
    write_tiny_model(model, "qwen3", seed=1)
    os.utime(model / WEIGHTS, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "another model" in quantcal("run", released).stderr


def test_a_private_file_of_format_1_may_be_deleted(released, quantcal, engines, tmp_path):
    quantcal("run", released)
    (tmp_path / "out/model/prod.env").unlink()
    result = quantcal("run", released)
    assert (result.exit_code, "prod.env" in result.stderr, len(engines)) == (0, False, 2)


def test_a_checkpoint_of_format_1_that_lost_a_shard_is_written_whole_in_todays_layout(
    released, quantcal, tmp_path, monkeypatch
):
    quantcal("run", released)
    monkeypatch.setattr(layout, "SHARD_BYTES", 200_000)
    next(tmp_path.glob("out/model/model-*.safetensors")).unlink()
    assert quantcal("run", released).exit_code == 0
    index = json.loads((tmp_path / "out/model/model.safetensors.index.json").read_text())
    shards = {path.name for path in tmp_path.glob("out/model/*.safetensors")}
    assert (set(index["weight_map"].values()), len(shards) > 1) == (shards, True)


def test_planning_again_for_format_1_begins_no_replacement(released, rows, tmp_path):
    spec = load_spec(released)
    stored = check(spec).plan.replace(format_version=1, recipe="")
    write_token_rows(rows, LENGTHS, seed=1)
    with pytest.raises(StageError, match="other data"):
        prepare_again(JobContext.open(spec, stored))
    assert not (tmp_path / "out/work/next").exists()
