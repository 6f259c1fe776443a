import json
from pathlib import Path

import numpy as np
import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.model.source import SourceModel
from quantcal_worker.planning import rows
from quantcal_worker.planning.shared_prefixes import SharedStarts
from quantcal_worker.stages.check import check
from tests.support.byte_tokenizer import ids_of, write_tokenizer
from tests.support.jobs import load_spec, write_job
from tests.support.rows import token_rows, write_rows
from tests.support.stored import prepare_and_merge

ROWS = token_rows([41] * 100)
"""Each has 40 predicted tokens, so 26 of them reach 1,024."""
BUILT_IN = Path(rows.__file__).with_name("texts.jsonl")
TEXTS = [json.loads(line) for line in BUILT_IN.read_text().splitlines()]
EARLIER = {"calibration": {"from": "out/calibration"}, "output": {"uri": "new"}}


@pytest.fixture
def job(tmp_path, model):
    def job(rows, samples, asked=(), dataset=(), **sections):
        file = rows if isinstance(rows, Path) else write_rows(tmp_path / "rows.jsonl", rows)
        return write_job(
            tmp_path,
            model,
            file,
            dataset={"samples": samples, **dict(dataset)},
            quantization={"scheme": "fp8-dynamic"},
            verification={"dataset": {"uri": None, **dict(asked)}},
            **sections,
        )

    return job


def chosen(path):
    """Where the gate's rows come from, calibration's rows, the gate's rows, and the notes."""
    job = check(load_spec(path))
    calibrated, judged = (
        [row.ids.tolist() for row in rows] for rows in (job.samples, job.held_out)
    )
    return job.plan.verification.baseline.rows, calibrated, judged, job.plan.verification.notes


def predicted(rows):
    return sum(len(row) - 1 for row in rows)


def test_the_rows_after_calibration_s_are_judged_on(job):
    assert chosen(job(ROWS, 10)) == ("unused", ROWS[:10], ROWS[10:42], [])


@pytest.mark.parametrize(("length", "count"), [(41, 26), (17, 64)])
def test_more_rows_than_asked_for_are_taken_to_reach_1024_tokens(job, length, count):
    _, _, judged, _ = chosen(job(ROWS, 10, {"samples": 2, "maxLength": length}))
    assert judged == [row[:length] for row in ROWS[10 : 10 + count]]


def test_a_seeded_calibration_leaves_the_rows_that_it_did_not_draw(job):
    _, drawn, judged, notes = chosen(job(ROWS[:40], 12, dataset={"seed": 3}))
    assert sorted(drawn + judged) == sorted(ROWS[:40])
    assert notes == ["calibration leaves only 28 of the 32 rows to verify on"]


def test_repeated_and_short_rows_are_passed_over(job):
    rows = ROWS[:10] * 8 + [[5, 6]] * 40 + [ROWS[10]] * 40 + ROWS[11:]
    assert chosen(job(rows, 10))[2] == ROWS[10:42]


def test_a_repeat_is_known_though_calibration_cut_it(job):
    assert chosen(job(ROWS[:10] + ROWS, 10, dataset={"maxLength": 8}))[2] == ROWS[10:42]


@pytest.mark.parametrize(("spare", "origin"), [(0, "built-in"), (3, "unused+built-in")])
def test_built_in_text_is_added_before_calibration_loses_a_row(job, model, spare, origin):
    write_tokenizer(model)
    found, calibrated, judged, notes = chosen(job(ROWS, 100 - spare))
    assert (found, calibrated + judged[:spare]) == (origin, ROWS)
    assert judged[spare] == ids_of(TEXTS[0]["text"])
    assert judged[spare + 1][:7] == ids_of("<user>")
    assert 1024 <= predicted(judged) < 6000
    assert f"the job has {40 * spare}, so it adds built-in" in notes[0]


def test_built_in_text_is_enough_with_short_rows_and_no_chat_template(job, model):
    settings = write_tokenizer(model) / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": None}))
    _, _, judged, _ = chosen(job(ROWS[:2], 2, {"maxLength": 3}))
    assert ({len(row) for row in judged}, predicted(judged) >= 1024) == ({3}, True)


@pytest.mark.parametrize("samples", [2, len(TEXTS)])
def test_built_in_text_that_is_calibrated_on_is_not_judged_on(job, model, tmp_path, samples):
    write_tokenizer(model)
    copy = tmp_path / "copy.jsonl"
    copy.write_text("".join(json.dumps(row) + "\n" for row in TEXTS[:samples]))
    _, calibrated, judged, _ = chosen(job(copy, samples))
    assert predicted(judged) >= 1024
    assert not [row for row in judged if row in calibrated]


@pytest.mark.parametrize("samples", [512, 100, 95])
def test_without_a_tokenizer_the_last_rows_are_held_back(job, samples):
    origin, calibrated, judged, notes = chosen(job(ROWS, samples))
    assert (origin, calibrated, judged) == ("held-back", ROWS[:74], ROWS[74:])
    assert "so only the first 74 of the" in notes[0]


def test_a_tokenizer_that_cannot_be_loaded_does_not_stop_rows_of_ids(job, model):
    (write_tokenizer(model) / "tokenizer.json").write_text("{}")
    assert chosen(job(ROWS, 512))[0] == "held-back"


def test_a_row_that_is_held_back_repeats_none_that_is_kept(job):
    _, calibrated, judged, _ = chosen(job(ROWS[:90] + ROWS[:10], 512))
    assert (calibrated, judged) == (ROWS[:64], ROWS[64:90])


@pytest.mark.parametrize("rows", [ROWS[:27], [*ROWS[:8], [5, 6, 7]], ROWS[:5] * 40])
def test_too_few_rows_and_no_tokenizer_are_refused(job, rows):
    words = r"needs 1,024 tokens .* no tokenizer.* add rows .* set verification\.dataset\.uri"
    with pytest.raises(StageError, match=words) as caught:
        chosen(job(rows, 8))
    assert caught.value.cause.exit_code == 2


def test_no_dataset_and_no_tokenizer_are_refused(job):
    prepare_and_merge(job(ROWS, 2))
    with pytest.raises(StageError, match=r"no rows of yours\. The built-in text cannot be used"):
        check(load_spec(job(ROWS, 2, **EARLIER)).replace(dataset=None))


def test_a_named_dataset_is_used_as_given_however_small(job, tmp_path):
    write_rows(tmp_path / "own.jsonl", [[5, 6, 7]])
    assert chosen(job(ROWS, 100, {"uri": "own.jsonl"})) == ("own", ROWS, [[5, 6, 7]], [])


def test_a_named_dataset_loses_the_rows_that_it_shares_with_calibration(job):
    _, _, judged, notes = chosen(job(ROWS, 3, {"uri": "rows.jsonl", "samples": 4}))
    assert judged == ROWS[3:7]
    assert notes[0].startswith("verification leaves out 3 rows of ")
    with pytest.raises(StageError, match="no row to verify on that calibration does not use"):
        chosen(job(ROWS, 100, {"uri": "rows.jsonl"}))


@pytest.mark.parametrize("asked", [{}, {"uri": "rows.jsonl"}])
def test_an_earlier_job_s_rows_and_their_repeats_are_not_judged_on(job, asked):
    rows = ROWS[:5] + ROWS
    prepare_and_merge(job(rows, 5))
    assert chosen(job(rows, 2, asked, **EARLIER))[2] == ROWS[5:37]


def test_the_rows_that_an_earlier_job_held_back_serve_the_next_one(job):
    prepare_and_merge(job(ROWS[:40], 512))
    assert chosen(job(ROWS[:40], 512, **EARLIER))[2] == ROWS[14:40]


@pytest.mark.parametrize(("first", "second"), [(8, 41), (41, 17)])
@pytest.mark.parametrize("asked", [{"samples": 90}, {"uri": "rows.jsonl", "samples": 90}])
def test_recorded_rows_are_known_in_any_order_and_at_any_cut(job, asked, first, second):
    spec = load_spec(job(ROWS, 10, dataset={"seed": 1, "maxLength": first}))
    source = SourceModel(spec.model, spec.storage)
    earlier = rows.choose_rows(spec, source)
    drawn = [ids.tolist() for ids in earlier.calibration.ids]
    spec = load_spec(job(ROWS, 10, asked | {"maxLength": second}, **EARLIER))

    judged = rows.choose_rows(spec, source, 10, earlier.digests).held_out.samples

    assert [row.ids.tolist() for row in judged] == [
        r[:second] for r in ROWS if r[:first] not in drawn
    ]


def test_a_bad_row_that_only_verification_takes_says_so(job):
    rows = [ROWS[0], 0, *ROWS[1:]]
    with pytest.raises(StageError, match=r"line 2: .* Only verification reads this"):
        chosen(job(rows, 1))
    assert chosen(job(rows, 1, {"skipBadRows": True}))[2] == ROWS[1:33]


def test_an_earlier_job_s_rows_are_known_without_its_dataset(job):
    first = job(ROWS, 10, dataset={"seed": 1})
    drawn = chosen(first)[1]
    prepare_and_merge(first)
    spec = load_spec(job(ROWS, 10, {"uri": "rows.jsonl", "samples": 90}, **EARLIER))
    judged = [row.ids.tolist() for row in check(spec.replace(dataset=None)).held_out]
    assert judged == [row for row in ROWS if row not in drawn]


def test_a_system_prompt_is_not_judged_and_is_no_part_of_the_1024_tokens(job):
    rows = [[7] * 30 + [10 + number, *row[:19]] for number, row in enumerate(ROWS)]
    planned = check(load_spec(job(rows, 10))).plan.verification
    assert planned.shared_starts == [30] * 52  # Each has 20 tokens of its own.
    assert "1,560 of the gate's 2,600 tokens are not judged" in planned.notes[0]


def test_only_a_long_start_that_a_different_row_shares_is_left_out():
    rows = [[1] * 20 + [2], [3] * 15 + [4], [1] * 30, [3] * 15 + [5], [6] * 40, [1] * 33, [6] * 40]
    assert SharedStarts().of([np.int32(row) for row in rows]) == [20, 0, 30, 0, 0, 30, 0]


def test_a_start_that_only_calibration_shares_is_no_evidence_either(job):
    rows = [[7] * 200 + [10 + number] * 5 for number in range(9)]
    with pytest.raises(StageError, match="and the job has 5\\."):
        check(load_spec(job(rows, 8)))
