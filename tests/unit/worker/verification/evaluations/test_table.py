"""The table of evaluations, with engines that are stood in for."""

import pickle

import pytest

from quantcal_api.base import ApiModel
from quantcal_api.outcome import Cause, Failure
from quantcal_worker.verification.evaluations import EVALUATIONS
from quantcal_worker.verification.evaluations.base import Evaluation
from tests.support.injected import LOOSE
from tests.support.jobs import report_in
from tests.support.written import PLAIN

BOTH = [("source", None), ("checkpoint", None)]


@pytest.fixture
def run(job, quantcal, engines, tmp_path):
    def run(**verification):
        quantization = {"scheme": "fp8-dynamic"} | PLAIN
        quantcal("run", job(quantization=quantization, verification=LOOSE | verification))
        return report_in(tmp_path / "out")

    return run


class Ranks(ApiModel):
    count: int


class NeedsTwoRanks(Evaluation[Ranks]):
    RESULT, key = Ranks, "ranks"

    def measure_checkpoint(self, engine):
        return Ranks(count=len(engine.scales()))

    def judge(self, result):
        return [Failure(cause=Cause.NOT_SERVABLE, message=f"it has {result.count} of 2 ranks")]


def test_a_new_entry_shares_the_engines_and_is_cached_and_judged(run, engines):
    EVALUATIONS.append(NeedsTwoRanks)
    try:
        reports = [run(), run()]
    finally:
        EVALUATIONS.remove(NeedsTwoRanks)
    for report in reports:
        assert report["failures"] == [{"cause": "NotServable", "message": "it has 1 of 2 ranks"}]
    assert engines == BOTH


def test_each_mode_is_the_same_after_it_is_sent_to_a_ray_actor():
    modes = [kind.MODE for kind in EVALUATIONS]
    assert pickle.loads(pickle.dumps(modes)) == modes


def test_only_a_checkpoint_that_passes_is_timed_and_only_once(run, engines):
    serving = {"requests": 4, "concurrency": 2, "inputLength": 8, "outputLength": 5}
    assert "the checkpoint was not timed: it has failed" in run(serving=serving, maxKl=0)["notes"]
    assert engines == BOTH
    for _ in range(2):
        timed = run(serving=serving)["serving"]
        speeds = [timed[name]["outputTokensPerSecond"] for name in ("source", "checkpoint")]
        assert (speeds, engines) == ([5, 10], BOTH * 2)


@pytest.mark.parametrize(
    "stored",
    [
        '{"emulated": null, "tensorParallel": 1, "failures": [], "notes": [], "accuracy": null}',
        '{"emulated": null, "notes": [], "results": {"scales": {"other": 1}}}',
    ],
    ids=["another file", "another result"],
)
def test_a_result_in_another_versions_form_is_measured_again(run, engines, tmp_path, stored):
    run(maxKl=0)
    (path,) = tmp_path.glob("out/work/*/verification/*/*-*.json")
    path.write_text(stored)
    assert run()["passed"]
    assert engines == [*BOTH, ("checkpoint", None)]
