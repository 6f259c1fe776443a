"""Calibration's engine measures the source for verification, as an engine of its own would."""

import json

import pytest

from quantcal_worker.calibration.rank import Rank
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.verification.source_units import units_for_calibration
from tests.engine.comparing import assert_same_figures, statistics_files
from tests.engine.replaying import partials
from tests.support.jobs import load_spec, report_in, run_here
from tests.support.rows import write_token_rows

# A batch has 64 tokens, so the first row runs in three chunks. It is longer than any sample.
HELD_OUT = [150, 30, 20]


@pytest.fixture(scope="module")
def verifying(job, tmp_path_factory):
    rows = write_token_rows(tmp_path_factory.mktemp("gate") / "rows.jsonl", HELD_OUT, seed=5)
    verification = {"dataset": {"uri": str(rows), "samples": len(HELD_OUT)}}
    return lambda: job("hy3", verification=verification, output={"keepWork": True})


@pytest.fixture
def loaded(monkeypatch, model):
    """The models that vLLM has loaded in this process."""
    from quantcal_worker.engine import lifecycle

    names, real = [], lifecycle.LLM

    def counted(**arguments):
        names.append("source" if arguments["model"] == str(model("hy3")) else "checkpoint")
        return real(**arguments)

    monkeypatch.setattr(lifecycle, "LLM", counted)
    return names


def test_a_job_loads_each_model_once_and_measures_what_two_loads_would(verifying, loaded, output):
    path = verifying()
    once = report_in(out := run_here(path))
    assert loaded == ["source", "checkpoint"]
    for stage in ("calibrate", "quantize", "verify"):
        records = [json.loads(file.read_text()) for file in out.glob(f"work/*/usage/{stage}-*")]
        busy, held = (sum(each[field] for each in records) for field in ("busySeconds", "seconds"))
        assert 0 < busy < held, stage

    # As if calibration had been killed after its own units, and one of verification's.
    (cache,) = out.glob("work/*/verification/*")
    kept = cache / "000001.safetensors"
    stamp = kept.stat().st_mtime_ns
    for file in {*cache.glob("*.safetensors"), *cache.glob("*-*.json")} - {kept}:
        file.unlink()
    twice = report_in(run_here(path))
    assert loaded == ["source", "checkpoint"] * 2
    assert kept.stat().st_mtime_ns == stamp

    assert_same_figures(once, twice)
    for ours, expected in ((once, twice), (once["draft"], twice["draft"])):
        assert ours["basePerplexity"] == pytest.approx(expected["basePerplexity"], rel=1e-4)
        assert 0 < ours["kl"] == pytest.approx(expected["kl"], rel=0.01)
    assert statistics_files(out) == statistics_files(output("hy3"))


def test_held_out_rows_between_two_units_leave_no_trace_in_their_statistics(verifying, output):
    job = prepare(load_spec(path := verifying()))
    first, second, *_ = job.plan.units
    rank = Rank(job)
    rank.start()
    try:
        for unit in (first, *units_for_calibration(job), second):
            rank.run(unit)
        rank.flush()
    finally:
        rank.replica.close()
    assert units_for_calibration(job) == []
    ours, expected = (partials(each)[:2] for each in (path.parent / "out", output("hy3")))
    assert [file.read_bytes() for file in ours] == [file.read_bytes() for file in expected]
