"""The output never costs the user an input, and `plan` finds one that cannot be written."""

import shutil

import pytest

from tests.support.jobs import contents

FP8 = {"scheme": "fp8-static"}


@pytest.mark.parametrize(
    "place", ["out/model", "out/model/base", "out/calibration", "out/work/next/model"]
)
@pytest.mark.parametrize("links", [0, 1, 2])
def test_weights_in_the_output_are_refused(job, quantcal, model, tmp_path, place, links):
    """With two links the weights lie elsewhere, but are reached through a link in the output."""
    inside = shutil.copytree(model, tmp_path / place)
    weights = "model.safetensors"
    if links == 2:
        (inside / weights).rename(tmp_path / weights)
        (inside / weights).symlink_to(tmp_path / weights)
    (model / weights).unlink()
    (model / weights).symlink_to(inside / weights)
    before = contents(inside)
    path = job(quantization=FP8, model={"uri": str(model if links else inside)})
    result = quantcal("run", path, "--overwrite")
    assert (result.exit_code, contents(inside)) == (2, before)
    assert "choose another output" in result.stderr


@pytest.mark.parametrize("field", ["uri", "modelUri", "calibrationUri"])
@pytest.mark.parametrize(
    ("place", "words"), [("/proc/out", "cannot be written"), ("rows.jsonl/out", "a file stands")]
)
def test_plan_refuses_an_output_that_cannot_be_written(
    job, quantcal, tmp_path, field, place, words
):
    result = quantcal("plan", job(quantization=FP8, output={field: place}))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "out").exists()
