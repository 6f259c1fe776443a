"""Killing each part of a job once, and stopping its storage, changes no byte. See `kills`."""

import pytest

from tests.cluster.jobs.concurrent.kills import run_with_kills


def assert_unharmed(run):
    status, progress = run.status, run.progress
    assert 0 < progress["samplesDone"] < status["plan"]["samples"]
    assert min(progress["tokensPerSecond"], progress["secondsLeft"]) > 0
    assert {stage["name"]: (stage["attempts"], stage["faults"]) for stage in status["stages"]} == {
        "prepare": (1, 0),
        "calibrate": (3, 1),
        "merge": (2, 1),
        "quantize": (2, 1),
    }
    assert {"calibration/manifest.json", "model/config.json"} <= run.files.keys()
    assert run.files == run.expected_files


def test_killing_each_part_once_and_stopping_storage_changes_no_byte(job_with_kills):
    assert_unharmed(job_with_kills.result())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_real_vllm_starts_again_after_each_kill_and_changes_no_byte(
    cluster, spec_in, inputs, site, tmp_path
):
    assert_unharmed(run_with_kills(cluster, spec_in, inputs, site, tmp_path, stub=False))
