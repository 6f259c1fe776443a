"""Whole jobs with parallelism.expertParallel give the figures of those without it."""

import pytest

from tests.support.jobs import report_in, run_here, write_job

WHOLE_EXPERTS = {"tensorParallel": 2, "expertParallel": True}
# These are too narrow to be split in whole blocks or groups.
ONLY_EXPERTS = {"ignore": ["self_attn"]}


@pytest.mark.usefixtures("forked_tp_workers")
@pytest.mark.parametrize(
    ("quantization", "served"),
    [
        ({"scheme": "fp8-static"}, True),
        ({"scheme": "fp8-block"} | ONLY_EXPERTS, True),
        ({"scheme": "w4a16", "groupSize": 128} | ONLY_EXPERTS, True),
        ({"scheme": "int8-dynamic", "format": "ascend"}, False),
    ],
    ids=lambda value: value["scheme"] if isinstance(value, dict) else "",
)
def test_both_models_are_verified_with_whole_experts(
    tmp_path, model, rows, output, quantization, served
):
    def report(name, parallelism):
        sections = {
            "calibration": {"from": str(output("qwen3_moe", "per-head") / "calibration")},
            "quantization": quantization,
            "verification": {"dataset": {"samples": 3}, "maxKl": 0.1},
            "parallelism": parallelism,
        }
        return report_in(run_here(write_job(tmp_path / name, model("qwen3_moe"), rows, **sections)))

    split, whole = report("split", WHOLE_EXPERTS), report("whole", {})
    assert (split["passed"], split["served"]) == (True, served)
    assert (split["method"]["tensorParallel"], split["checkpoint"]["expertParallel"]) == (2, True)
    assert split["method"]["scalesRead"] == whole["method"]["scalesRead"]
    # A rank's static scale covers only its own experts, so inputs are rounded otherwise.
    tolerance = 0.5 if split["method"]["scalesRead"] else 0.05
    assert split["kl"] == pytest.approx(whole["kl"], rel=tolerance)
    assert split["basePerplexity"] == pytest.approx(whole["basePerplexity"], rel=1e-4)
