"""A job whose checkpoint needs no statistics may leave `dataset` out."""

import json

import pytest
from pydantic import ValidationError

from quantcal_api.spec import Spec
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.injected import LOOSE
from tests.support.jobs import report_in, without_lock, write_spec
from tests.support.specs import MINIMAL_SPEC, NEED_A_DATASET
from tests.support.written import PLAIN


@pytest.fixture
def without_data(tmp_path, model):
    write_tokenizer(model)

    def write(scheme, **quantization):
        spec = {
            "model": {"uri": str(model)},
            "engine": {"device": "cpu"},
            "quantization": {"scheme": scheme} | quantization,
            "verification": LOOSE,
            "output": {"uri": "bare"},
        }
        return write_spec(tmp_path / "bare.yaml", spec)

    return write


@pytest.mark.parametrize(("scheme", "settings"), [("fp8-dynamic", {}), ("w8a16", PLAIN)])
def test_it_writes_what_plain_rounding_does_and_is_judged_on_the_built_in_text(
    without_data, job, quantcal, engines, tmp_path, scheme, settings
):
    for _ in ("the first run", "a run that finds everything stored"):
        result = quantcal("run", without_data(scheme, **settings))
        assert result.exit_code == 0, result.stderr
        assert (engines.calibrated, len(engines)) == ([], 2)
    output = tmp_path / "bare"
    report = report_in(output)
    assert (report["passed"], report["method"]["rows"]) == (True, "built-in")
    assert report["calibration"] is None
    assert not (output / "calibration").exists()
    assert "Artifacts" not in result.stdout
    assert "Not calibrated" in (output / "report.html").read_text()
    assert any("rounded to nearest" in note for note in report["notes"]) == (not settings)

    quantcal("run", job(quantization={"scheme": scheme} | PLAIN))
    assert without_lock(output / "model") == without_lock(tmp_path / "out/model")


def test_its_plan_has_no_ray_cluster(without_data, quantcal):
    plan = json.loads(quantcal("plan", "--json", without_data("fp8-dynamic")).stdout)
    assert [(child["stage"], child["kind"]) for child in plan["children"]] == [
        (stage, "Job") for stage in ("prepare", "quantize", "verify")
    ]


def test_it_is_another_job_than_the_one_with_a_dataset(without_data, job, quantcal, engines):
    assert quantcal("run", without_data("fp8-dynamic")).exit_code == 0
    calibrating = job(quantization={"scheme": "fp8-dynamic"}, output={"uri": "bare"})
    assert quantcal("run", calibrating).exit_code == 2
    assert quantcal("run", calibrating, "--overwrite").exit_code == 0
    assert quantcal("run", without_data("fp8-dynamic")).exit_code == 2
    assert quantcal("run", without_data("fp8-dynamic"), "--overwrite").exit_code == 0


def test_integers_are_not_rounded_to_nearest_unless_the_job_says_so(without_data, refusal):
    said = " ".join(refusal(without_data("w4a16")).split())
    assert "w4a16 needs a dataset" in said
    assert "smoothing: false, clipping: false, errorFeedback: false" in said


@pytest.mark.parametrize("fields", NEED_A_DATASET)
def test_whatever_asks_for_statistics_needs_a_dataset(fields):
    with pytest.raises(ValidationError, match="dataset is required"):
        Spec.model_validate(MINIMAL_SPEC | fields)
