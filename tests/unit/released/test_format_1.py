"""What version 0.1.0 stored must open in every later version. Never regenerate `format-1`.

Its results are those of a real run of its job.yaml, on dummy weights.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from quantcal_api.spec import Spec, Storage
from quantcal_api.status import Status
from quantcal_worker.quantization.activation_scales import input_amax
from quantcal_worker.report.contents import Report
from quantcal_worker.stages.merge import merge
from quantcal_worker.statistics.ranges import Ranges
from quantcal_worker.storage import Folder
from tests.support.channels import stored_channel_stats
from tests.support.jobs import artifact, load_spec, report_in
from tests.unit.operator.world import World

STORED = Path(__file__).with_name("format-1")
RESULTS = STORED / "results"


def stored_job(phase):
    jobs = yaml.safe_load_all((STORED / "stored-jobs.yaml").read_text())
    return next(job for job in jobs if job["status"]["phase"] == phase)


def reopened(model, stored):
    return json.loads(model.model_validate(stored).model_dump_json(exclude_unset=True))


def met_by_the_operator(job):
    world = World()
    world.job = job
    world.reconcile()
    return world


def test_its_plan_is_found_and_its_partial_results_merge_to_its_artifacts(tmp_path, monkeypatch):
    copy = shutil.copytree(STORED, tmp_path / STORED.name) / "results"
    for file in [copy / "report.json", *copy.glob("calibration/[!.]*")]:
        file.unlink()
    monkeypatch.setenv("QUANTCAL_CLAIMS_DIR", str(tmp_path))

    merge(load_spec(STORED / "job.yaml"))

    manifest = artifact(RESULTS, "manifest.json")
    assert artifact(copy, "manifest.json")["tokenCounts"] == manifest["tokenCounts"]
    for name in manifest["files"].keys() - {"statistics.safetensors"}:
        assert artifact(copy, name) == artifact(RESULTS, name), name


def test_its_artifacts_give_the_quantizer_their_ranges_and_channels():
    site = "model.layers.0.self_attn.qkv_proj"
    bounds = artifact(RESULTS, "activation_stats.json")[site]
    peak = max(-bounds["min"], bounds["max"])

    ranges = Ranges.load(Folder.open(str(RESULTS / "calibration"), Storage()))

    assert input_amax(ranges, site) == peak > 0
    assert stored_channel_stats(RESULTS)[site].amax.max() == pytest.approx(peak)


def test_its_report_opens_whole():
    stored = report_in(RESULTS)

    assert reopened(Report, stored) == stored


@pytest.mark.parametrize("phase", ["Calibrating", "Succeeded", "Failed"])
@pytest.mark.parametrize(("part", "model"), [("spec", Spec), ("status", Status)])
def test_its_jobs_open_whole(phase, part, model):
    stored = stored_job(phase)[part]

    assert reopened(model, stored) == stored


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_job_that_has_ended_is_left_alone(phase):
    assert met_by_the_operator(stored_job(phase)).writes == []


def test_a_job_at_work_goes_on_with_its_own_image_and_names():
    job = stored_job("Calibrating")
    image = job["status"]["workerImage"]

    (cluster,) = met_by_the_operator(job).resources.values()

    assert cluster["metadata"]["name"] == "qwen3-fp8-8bdae6cc-ray-1"
    assert cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"] == image
