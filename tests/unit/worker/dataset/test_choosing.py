"""Which files are read, and which of their rows are used."""

import json
import random

import pytest

from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset import limits
from tests.support.saving import array, jsonl, parquet, table


def numbered(*numbers):
    return [{"input_ids": [number]} for number in numbers]


def test_a_folder_or_a_glob_is_read_in_the_order_of_its_names(read, refused, save, monkeypatch):
    names = ["b.jsonl", "a [1]/z.json", "c/d/e.JSONL", "a.jsonl"]
    files = {name: jsonl(numbered(number)) for number, name in enumerate(names)}
    litter = [
        "README.txt",
        "LICENSE-DATA.txt",
        ".DS_Store",
        "._a.jsonl",
        "_SUCCESS",
        "dataset_info.json",
        ".git/a.json",
    ]
    folder = save(files | dict.fromkeys([*litter, "load.py"], b"litter"))

    assert read(folder) == read(f"{folder}/") == [[1], [3], [0], [2]]
    assert read(folder / "*.jsonl") == read(folder / "[ab].json?") == [[3], [0]]
    assert read(folder / "**/*.json*") == [[1], [3], [0]]
    assert read(folder / "a [1]") == read(folder / "*/*.json") == [[1]]
    assert read(folder / "a [1]/*.json") == read(folder / "[a]*/*.json") == [[1]]
    assert "`**` only between slashes" in refused(folder / "**.jsonl")
    assert f"no dataset file at {folder}/*.csv" in refused(folder / "*.csv")

    (folder / "copy.csv").write_bytes(table(numbered(9)))
    assert "several formats: json (a [1]/z.json), csv (copy.csv)" in refused(folder)
    assert read(folder, format="csv") == [[9]]
    monkeypatch.setattr(limits, "FILES", 3)
    assert "more than 3 files" in refused(folder)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.jsonl", "a.jsonl.gz"], "has both a.jsonl and a.jsonl.gz"),
        (["data-0.arrow", "state.json"], "Arrow is not read"),
        (["_a.jsonl", "_b.jsonl"], "read only if it is given in full"),
    ],
)
def test_a_folder_that_cannot_be_read_as_it_is_says_why(refused, save, names, words):
    assert words in refused(save(dict.fromkeys(names, jsonl(numbered(1)))))


def test_a_link_to_a_dataset_s_page_gets_its_whole_uri_as_advice(read):
    with pytest.raises(StageError, match=r"write hf://datasets/org/name$"):
        read("https://huggingface.co/datasets/org/name")


def drawn(count, seed):
    draw = random.Random(seed).random
    return sorted(range(count), key=lambda _: draw())


def test_a_seed_draws_the_same_rows_from_any_format_and_any_sharding(read, save):
    rows = numbered(*range(200))
    for files in (
        {"a.jsonl": jsonl(rows)},
        {"a.json": array(rows)},
        {"a.csv": table(rows)},
        {"a.parquet": parquet(rows[:150], row_group_size=70), "b.parquet": parquet(rows[150:])},
    ):
        assert read(save(files), samples=20, seed=5) == [[n] for n in drawn(200, 5)[:20]]


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("write", [jsonl, parquet])
def test_later_rows_make_up_for_skipped_ones_and_the_next_are_unused(read, save, seed, write):
    # So few are good that a seeded sample takes several passes.
    path = save(
        {f"a.{write.__name__}": write(numbered(*(n if n % 10 == 9 else -1 for n in range(300))))}
    )
    order = drawn(300, seed) if seed else list(range(300))
    good = [number for number in order if number % 10 == 9]
    options = {"seed": seed, "skip_bad_rows": True}

    assert read(path, samples=8, **options) == [[number] for number in good[:8]]
    assert len(read.skipped) == order.index(good[7]) - 7
    assert read(path, used=8, samples=99, **options) == [[number] for number in good[8:]]


def test_where_a_row_is_cut_does_not_decide_whether_it_is_skipped(read, save):
    path = save({"a.jsonl": jsonl([{"input_ids": [1, 9999]}, *numbered(2)])})
    assert read(path, length=1, skip_bad_rows=True) == [[2]]


def test_skipping_gives_up_on_a_dataset_of_bad_rows(refused, save):
    for count, words in ((3, "has only bad rows"), (2000, "1,001 bad rows and 0 good ones")):
        path = save({"a.jsonl": jsonl([{"body": "a"}] * count)})
        assert words in refused(path, samples=5, seed=1, skip_bad_rows=True)


def test_skipped_rows_are_counted_in_a_warning_and_in_the_plan(quantcal, job, rows):
    rows.write_text('{"input_ids": [\n' * 2 + rows.read_text())
    result = quantcal("plan", "--json", job(dataset={"samples": 5, "skipBadRows": True}))
    plan = json.loads(result.stdout)
    assert (plan["samples"], plan["skippedRows"]) == (5, 2)
    assert f"warning: skipped 2 bad rows of {rows}. The first is {rows}, line 1" in result.stderr
