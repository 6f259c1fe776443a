"""Tasks through the real lm-eval. The engines are stood in for."""

import json
import math
import pickle
import re

import pytest
import yaml

from quantcal_worker.stages import pipeline
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.injected import LOOSE
from tests.support.jobs import report_in
from tests.support.models import write_tiny_model
from tests.support.tasks import questions, write_task
from tests.support.written import PLAIN


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def model(tmp_path):
    return write_tokenizer(write_tiny_model(tmp_path / "source", "qwen3"))


@pytest.fixture
def folder(tmp_path):
    return write_task(tmp_path / "tasks", "quiz", questions(50, hard=5))


@pytest.fixture
def run(job, quantcal, engines, folder):
    def run(*tasks, command="run", **verification):
        settings = LOOSE | {"tasks": list(tasks), "taskPath": str(folder)} | verification
        quantization = {"scheme": "fp8-dynamic"} | PLAIN
        return quantcal(command, job(quantization=quantization, verification=settings))

    return run


def test_a_checkpoint_below_its_recovery_is_not_published(run, engines, tmp_path):
    result = run({"name": "quiz", "minRecovery": 0.91})

    report = report_in(tmp_path / "out")
    assert (result.exit_code, report["failures"][0]["cause"]) == (3, "RecoveryTooLow")
    assert "acc on quiz went from 1 to 0.9" in result.stderr
    assert not (tmp_path / "out/model/config.json").exists()
    [score] = report["tasks"]
    # Five of 50 differences are -1, and the others 0.
    assert score["stderr"] == pytest.approx(math.sqrt(0.1 * 0.9 / 49))
    assert (score["questions"], score["recovery"], score["minRecovery"]) == (50, 0.9, 0.91)

    assert run({"name": "quiz", "minRecovery": 0.9}).exit_code == 0
    assert [subject for subject, _ in engines] == ["source", "checkpoint"]
    assert (
        "| quiz | acc | 50 | 1.000 | 0.9000 | 0.043 |"
        in (tmp_path / "out/model/README.md").read_text()
    )
    assert not list(tmp_path.glob("out/work/**/task-*"))
    assert not list(tmp_path.glob("datasets/**/*.arrow"))


@pytest.mark.parametrize(
    ("by_size", "score", "stderr"),
    [(True, 45 / 60, math.hypot(50 * 0.3 / 7, 0) / 60), (False, 0.45, 0.3 / 7 / 2)],
)
def test_a_group_has_one_score_however_it_weighs_its_tasks(
    run, folder, tmp_path, by_size, score, stderr
):
    write_task(folder, "short", questions(10, hard=10))
    mean = [{"metric": "acc", "aggregation": "mean", "weight_by_size": by_size}]
    group = {"group": "both", "task": ["quiz", "short"], "aggregate_metric_list": mean}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))

    assert run({"name": "both"}).exit_code == 0
    [found] = report_in(tmp_path / "out")["tasks"]
    assert (found["name"], found["questions"]) == ("both", 60)
    assert (found["checkpoint"], found["stderr"]) == pytest.approx((score, stderr))


def test_other_right_answers_are_scored_anew(run, folder, tmp_path):
    run({"name": "quiz", "limit": 20})
    write_task(folder, "quiz", [row | {"answer": 0} for row in questions(50, hard=5)])
    run({"name": "quiz", "limit": 20})

    [score] = report_in(tmp_path / "out")["tasks"]
    assert (score["source"], score["checkpoint"], score["recovery"]) == (0, 0.25, None)


def test_a_task_that_changes_during_the_job_is_refused(run, folder, monkeypatch):
    quantize = pipeline.quantize

    def edit_and_quantize(*arguments, **options):
        write_task(folder, "quiz", questions(50, hard=6))
        quantize(*arguments, **options)

    monkeypatch.setattr(pipeline, "quantize", edit_and_quantize)
    assert "the task quiz has changed since the job was planned" in run({"name": "quiz"}).stderr


def test_plan_says_when_the_questions_are_too_few(run):
    few = run({"name": "quiz", "limit": 25, "minRecovery": 0.98}, command="plan").stdout
    enough = run({"name": "quiz", "minRecovery": 0.9}, command="plan").stdout

    assert "25 questions of quiz are too few to tell a minRecovery of 0.98" in few
    assert "raise its limit to 500 questions" in few
    assert ("50 questions of quiz" in enough, "too few to tell" in enough) == (True, False)


def test_the_questions_of_a_tag_are_counted_for_each_task(run, folder):
    for name, count in (("long", 30), ("short", 10)):
        write_task(folder, name, questions(count), tag="both")
    plan = run({"name": "both", "minRecovery": 0.9}, command="plan").stdout

    assert "40 questions of both" in plan
    assert "10 questions of short are too few" in plan


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("GSM8k", {}, "GSM8k is unknown. Did you mean gsm8k"),
        ("gsm8k", {}, "the task gsm8k or its data cannot be used: ConnectionError"),
        ("quiz", {"dataset_kwargs": {"data_files": {"test": "gone.jsonl"}}}, "gone.jsonl"),
        ("quiz", {"doc_to_text": "{{questoin}}"}, "'questoin' is undefined"),
        ("quiz", {"text": "a: [\n"}, "quiz.yaml"),
    ],
)
def test_a_bad_task_is_found_before_anything_is_written(
    run, folder, tmp_path, name, settings, words
):
    write_task(folder, "quiz", questions(3), **settings)
    result = run({"name": name})

    assert result.exit_code == 2, result.output
    assert words in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_score_that_turns_negative_fails(run, folder):
    rows = questions(4, hard=4)
    rows[:2] = [row | {"choices": ["a", "b"], "answer": 0} for row in rows[:2]]
    write_task(folder, "quiz", rows, metric_list=[{"metric": "mcc"}])
    result = run({"name": "quiz", "minRecovery": 0.5})

    assert (result.exit_code, "went from 1 to -1, a recovery of 0" in result.stderr) == (3, True)


def test_a_task_that_shuffles_as_it_loads_is_the_same_task_in_every_stage(run, folder):
    shuffle = "import random\ndef docs(rows):\n    return rows.select(random.sample(range(9), 9))\n"
    (folder / "helper.py").write_text(shuffle)
    write_task(folder, "quiz", questions(9), text="process_docs: !function helper.docs\n")

    assert run({"name": "quiz"}, trustTaskCode=True).exit_code == 0


def test_a_group_changes_the_settings_of_a_task(run, folder):
    group = {"group": "mine", "task": [{"task": "quiz", "num_fewshot": 3}]}
    (folder / "mine.yaml").write_text(yaml.safe_dump(group))
    plain, with_examples = (
        int(
            re.search(r"at most ([\d,]+) tokens", run({"name": name}, command="plan").stdout)[
                1
            ].replace(",", "")
        )
        for name in ("quiz", "mine")
    )

    assert with_examples > 4 * plain


def test_a_task_of_lm_eval_that_can_run_text_needs_trust_too(run):
    assert "would run lm-eval's ruler" in run({"name": "niah_single_1"}, command="plan").stderr


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("how", ["function", "include", "template", "metric", "pickle", "answers"])
def test_no_code_of_a_task_runs_unless_it_is_trusted(run, folder, tmp_path, how):
    mark = tmp_path / "ran"
    code = f"open({str(mark)!r}, 'w')\ndef text(doc):\n    return doc['question']\n"
    for name in ("helper.py", "judge/judge.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    (folder / "base").write_text("doc_to_text: !function helper.text\n")
    (folder / "rows.pkl").write_bytes(pickle.dumps(Touches(mark)))
    template = f"{{{{ lipsum.__globals__.__builtins__.open({json.dumps(str(mark))}, 'w').mode }}}}"
    settings = {
        "function": {"doc_to_text": None, "text": "doc_to_text: !function helper.text\n"},
        "include": {"doc_to_text": None, "include": "base"},
        "template": {"doc_to_text": template},
        "metric": {"metric_list": [{"metric": "judge", "aggregation": "mean"}]},
        "pickle": {
            "dataset_path": "pandas",
            "dataset_kwargs": {"data_files": {"test": "rows.pkl"}},
        },
        "answers": {"unsafe_code": True},
    }[how]
    write_task(folder, "quiz", questions(3), **settings)

    result = run({"name": "quiz"}, command="plan")
    assert (result.exit_code, mark.exists()) == (2, False)
    assert ("Pickle" if how == "pickle" else "set verification.trustTaskCode") in result.stderr
    if how not in ("metric", "pickle"):  # Those two files are no working metric and no table.
        assert run({"name": "quiz"}, command="plan", trustTaskCode=True).exit_code == 0
        assert mark.exists() == (how != "answers")
