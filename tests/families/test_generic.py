"""A class that no family has tested either finishes a verified job, or is refused by `plan`."""

import pytest

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages.check import check
from tests.support.jobs import load_spec, report_in, run_here
from tests.support.modern import write_model
from tests.support.strangers import STRANGERS, write_stranger_job

REFUSED = {
    "gpt2": r"named like transformer\.h\.0\..* numbered `layers`",
    "falcon": r"named like transformer\.h\.0\..* numbered `layers`",
    "jamba": r"vLLM cannot load .* Layer 0 \(linear_attention\)",
}


@pytest.mark.parametrize("name", [name for name in STRANGERS if name not in REFUSED])
def test_a_whole_run_is_served_and_published(tmp_path, name):
    source = write_model(tmp_path / "source", STRANGERS[name])
    output = run_here(write_stranger_job(tmp_path, source))
    report = report_in(output)
    assert (output / "model" / "config.json").exists()
    assert report["served"]
    assert 0 < report["kl"] < 0.03
    assert not [note for note in report["notes"] if "unchecked" in note]


@pytest.mark.parametrize("name", REFUSED)
def test_the_plan_is_refused_with_what_is_missing(tmp_path, name):
    source = write_model(tmp_path / "source", STRANGERS[name])
    with pytest.raises(StageError, match=REFUSED[name]) as caught:
        check(load_spec(write_stranger_job(tmp_path, source)))
    assert caught.value.cause is Cause.INVALID_MODEL
