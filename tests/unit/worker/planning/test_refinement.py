"""When a checkpoint is refined, and on which rows."""

import json

import pytest

from quantcal_worker.planning import refinement
from quantcal_worker.stages.check import check, summarize
from quantcal_worker.stages.quantize import quantize
from tests.support.jobs import load_spec, without_lock
from tests.support.rows import token_rows, write_rows, write_token_rows
from tests.support.stored import prepare_and_merge

W4 = {"scheme": "w4a16"}
ASKED = W4 | {"refine": "enabled"}
ON_A_GPU = {"engine": {"device": "cuda"}}


@pytest.fixture
def enough(job, rows, monkeypatch):
    """A job with just enough tokens for `auto`."""
    monkeypatch.setattr(refinement, "ENOUGH_TOKENS", 400)
    write_token_rows(rows, [100] * 4)
    usual = {"dataset": {"samples": 4}, "quantization": W4, "verification": {"enabled": False}}
    return lambda **sections: job(**usual | sections)


def refinement_line(quantcal, path):
    result = quantcal("plan", path)
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.partition("Refinement:")[2].partition("GPUs:")[0].split())


@pytest.mark.parametrize(
    ("sections", "line"),
    [
        ({}, "400 tokens, on the CPU"),
        (ON_A_GPU, "400 tokens, on a GPU"),
        (ON_A_GPU | {"pods": {"quantize": {"nodeSelector": {"a": "b"}}}}, "400 tokens, on the CPU"),
        ({"dataset": {"samples": 3}}, "none, because that needs a dataset of 400 tokens"),
        ({"dataset": {"samples": 3}, "quantization": ASKED}, "300 tokens, on the CPU"),
        ({"quantization": W4 | {"refine": "disabled"}}, "none"),
        ({"quantization": W4 | {"errorFeedback": False}}, "none"),
        ({"quantization": {"scheme": "int8-dynamic"}}, "400 tokens, on the CPU"),
        ({"quantization": {"scheme": "w8a16"}}, "none"),
    ],
)
def test_plan_says_whether_and_where(enough, quantcal, sections, line):
    assert refinement_line(quantcal, enough(**sections)) == line


def test_the_operator_can_keep_the_stage_off_gpus(enough, quantcal, monkeypatch):
    monkeypatch.setenv("QUANTCAL_NO_QUANTIZE_GPU", "1")
    assert refinement_line(quantcal, enough(**ON_A_GPU)) == "400 tokens, on the CPU"


@pytest.mark.parametrize(("samples", "line"), [(4, "400 tokens"), (400, "none, because one layer")])
def test_the_hidden_states_must_fit_on_the_gpu(enough, quantcal, rows, samples, line):
    """Eight copies of 40,000 tokens of 128 values take 78 MiB."""
    write_token_rows(rows, [100] * samples)
    job = enough(**ON_A_GPU, dataset={"samples": samples}, parallelism={"gpuMemory": "75Mi"})
    assert refinement_line(quantcal, job).startswith(line)


def test_a_gpu_of_unknown_size_is_taken_to_hold_its_share_of_the_model(
    enough, quantcal, monkeypatch
):
    monkeypatch.setattr(refinement, "_SMALL_GPU", 1)
    assert "does not promise" in refinement_line(quantcal, enough(**ON_A_GPU))
    monkeypatch.setattr(refinement, "_device_bytes", lambda *_: 1000)
    assert refinement_line(quantcal, enough(**ON_A_GPU)) == "400 tokens, on a GPU"


@pytest.mark.parametrize(("scheme", "tokens"), [("w4a16", 400), ("fp8-static", 100)])
def test_eight_bit_weights_take_a_quarter_of_the_tokens(
    enough, quantcal, monkeypatch, scheme, tokens
):
    monkeypatch.setattr(refinement, "MOST_TOKENS", 400)
    line = refinement_line(quantcal, enough(**ON_A_GPU, quantization={"scheme": scheme}))
    assert line == f"{tokens} tokens, on a GPU"


def test_a_large_model_is_refined_only_on_a_gpu_and_its_pods_ask_for_one(
    enough, quantcal, monkeypatch
):
    monkeypatch.setattr(refinement, "_SMALL_MODEL", 1000)
    assert "has no GPU" in refinement_line(quantcal, enough())
    children = json.loads(quantcal("plan", enough(**ON_A_GPU), "--json").stdout)["children"]
    assert [each["gpusPerPod"] for each in children if each["role"] == "quantize"] == [1]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"errorFeedback": False}, "errorFeedback is false"),
        ({"scheme": "fp8-static", "format": "angelslim"}, "format rounds to nearest"),
    ],
)
def test_what_cannot_be_refined_is_refused_if_it_is_asked_for(enough, refusal, settings, reason):
    assert reason in refusal(enough(quantization=ASKED | settings))


def test_the_budget_takes_the_start_of_every_row_first(enough, monkeypatch):
    monkeypatch.setattr(refinement, "_ROW_TOKENS", 60)
    monkeypatch.setattr(refinement, "MOST_TOKENS", 4 * 300)
    rows = token_rows([100] * 4)
    taken = [row.ids.tolist() for row in check(load_spec(enough())).refinement_rows]
    assert taken == [*(row[:60] for row in rows), rows[0][60:]]


def test_reused_statistics_are_refined_on_no_row_of_the_gates(enough, reusing, tmp_path, refusal):
    prepare_and_merge(enough())
    statistics, fresh = tmp_path / "out/calibration", token_rows([600] * 5, seed=1)
    assert "no dataset" in refusal(reusing(statistics, quantization=ASKED))
    dataset = {"uri": str(write_rows(tmp_path / "fresh.jsonl", fresh))}
    sections = {"dataset": dataset, "verification": {"dataset": {"samples": 2}}}
    job = check(load_spec(reusing(statistics, quantization=ASKED, **sections)))
    used = [row.ids.tolist() for row in (*job.held_out, *job.refinement_rows)]
    assert sorted(used) == sorted(fresh)


def test_reused_statistics_are_refined_on_their_own_rows_whatever_the_gate_takes(
    enough, reusing, rows, tmp_path, quantcal
):
    prepare_and_merge(enough())
    write_rows(rows, token_rows([100] * 4) + token_rows([600] * 4, seed=1))
    statistics, sections = tmp_path / "out/calibration", {"dataset": {"uri": str(rows)}}
    for gate in ({"enabled": False}, {"dataset": {"samples": 2}}):
        job = check(load_spec(reusing(statistics, quantization=W4, verification=gate, **sections)))
        assert [row.ids.tolist() for row in job.refinement_rows] == token_rows([100] * 4)
    rows.unlink()
    assert "none, because" in refinement_line(
        quantcal, reusing(statistics, quantization=W4, **sections)
    )


def test_a_checkpoint_that_an_earlier_release_did_not_refine_stays(
    enough, quantcal, monkeypatch, tmp_path
):
    with monkeypatch.context() as earlier:
        earlier.setattr(refinement, "_LEFT_BY_AUTO", {"w4a16"})
        quantize(prepare_and_merge(enough()))
    before = without_lock(tmp_path / "out/model")
    assert "holds an unrefined one" in refinement_line(quantcal, enough())
    assert quantcal("run", enough()).exit_code == 0
    assert without_lock(tmp_path / "out/model") == before


def test_the_rows_go_once_the_checkpoint_is_published_and_come_back_for_a_lost_shard(
    enough, quantcal, tmp_path
):
    quantize(spec := prepare_and_merge(enough()))
    before = without_lock(tmp_path / "out/model")
    assert not list(tmp_path.glob("out/work/*/units/*"))
    assert summarize(check(spec)).refines_on is None
    next(tmp_path.glob("out/model/model-0*")).unlink()
    assert summarize(check(spec)).refines_on == "cpu"
    assert quantcal("run", enough()).exit_code == 0
    assert without_lock(tmp_path / "out/model") == before
