"""No job's output is read as rows, and no rows may lie where a job writes."""

import shutil

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.check import check
from quantcal_worker.stages.quantize import quantize
from tests.support.jobs import load_spec, write_job
from tests.support.rows import token_rows, write_rows
from tests.support.stored import prepare_and_merge

ROWS = token_rows([9, 8])
FP8 = {"scheme": "fp8-dynamic", "errorFeedback": False}


@pytest.fixture
def job(tmp_path, model):
    def job(uri, output, **sections):
        return write_job(tmp_path, model, uri, quantization=FP8, output=output, **sections)

    return job


def put(path, rows=ROWS):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def samples_of(path):
    return [sample.ids.tolist() for sample in check(load_spec(path)).samples]


@pytest.mark.parametrize(
    "output",
    [
        {"uri": "data/out"},
        {"uri": "data"},
        {"uri": "data/a", "modelUri": "data/b", "calibrationUri": "data/c/d"},
        {"uri": "data/a", "modelUri": "b", "calibrationUri": "c"},
    ],
)
def test_an_output_in_the_dataset_s_folder_is_not_read_by_its_job_or_another(job, tmp_path, output):
    put(tmp_path / "data/rows.json")
    quantize(prepare_and_merge(job("data", output)))

    for uri in ("data", "data/*", "data/*.json", "data/**", "data/**/*.json"):
        assert samples_of(job(uri, output)) == ROWS, uri
    assert samples_of(job("data", {"uri": "other"})) == ROWS


@pytest.mark.parametrize("more", [{}, {"modelUri": "data/served"}])
def test_a_staged_replacement_is_not_read(job, tmp_path, more):
    output = {"uri": "data/out", "overwrite": True} | more
    own = {"dataset": {"uri": str(put(tmp_path / "own.json", token_rows([5], seed=1)))}}
    put(tmp_path / "data/rows.json", token_rows([7]))
    quantize(prepare_and_merge(job("data", output)))
    put(tmp_path / "data/rows.json")
    quantize(prepare_and_merge(job("data", output, verification=own)))
    assert (tmp_path / "data/out/work/next/calibration/manifest.json").exists()

    assert samples_of(job("data", output)) == samples_of(job("data/**", output)) == ROWS


def test_rows_beside_another_job_s_artifacts_are_read(job, tmp_path):
    put(tmp_path / "rows.jsonl")
    prepare_and_merge(job("rows.jsonl", {"uri": "out", "calibrationUri": "data"}))
    shutil.move(tmp_path / "rows.jsonl", tmp_path / "data")

    assert samples_of(job("data", {"uri": "other"})) == ROWS


def test_rows_whose_names_only_look_like_an_output_are_read(job, tmp_path):
    for name in ("model/a.json", "report.json", "work/next/b.json", "work/sources/c.json"):
        put(tmp_path / "data" / name)

    assert samples_of(job("data", {"uri": "out"})) == ROWS * 4


def refusal(path):
    with pytest.raises(StageError, match="which this job writes and cleans") as caught:
        check(load_spec(path))
    assert caught.value.cause.exit_code == 2
    return str(caught.value)


OUTPUT = {"uri": "out", "modelUri": "served", "overwrite": True}


@pytest.mark.parametrize(
    "name", ["served/a.json", "out/calibration/a.json", "out/work/a/b.json", "out/report.json"]
)
def test_rows_where_the_job_writes_are_refused_however_they_are_reached(job, tmp_path, name):
    file = put(tmp_path / name)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/rows.json").symlink_to(f"../{name}")
    (tmp_path / "folder").symlink_to(file.parent)
    put(tmp_path / "rows.jsonl", token_rows([9], seed=1))

    for uri in (name, file.parent, f"{file.parent}/*.json", "links", f"folder/{file.name}"):
        refusal(job(uri, OUTPUT))
    named = {"dataset": {"uri": name}}
    assert str(file) in refusal(job("rows.jsonl", OUTPUT, verification=named))


def test_rows_that_are_reached_through_a_link_in_the_output_are_refused(job, tmp_path):
    put(tmp_path / "data/rows.jsonl")
    (tmp_path / "out/work").mkdir(parents=True)
    (tmp_path / "out/work/rows.jsonl").symlink_to(tmp_path / "data/rows.jsonl")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/rows.jsonl").symlink_to("../out/work/rows.jsonl")

    assert f"{tmp_path}/out/work, which" in refusal(job("links", OUTPUT))
    assert samples_of(job("data", OUTPUT)) == ROWS
