"""Task scores from vLLM, against those of lm-eval's own run of transformers."""

import random
from contextlib import chdir

import pytest

from tests.support import reference
from tests.support.byte_tokenizer import write_tokenizer
from tests.support.jobs import report_in, run_here, write_job
from tests.support.models import write_tiny_model
from tests.support.tasks import write_task

TASKS = ("choice", "generate", "rolling")


def words(chance, count):
    return " ".join(
        "".join(chance.choices("abcdefgh", k=chance.randint(1, 5))) for _ in range(count)
    )


def write_tasks(folder):
    chance = random.Random(0)
    rows = [
        {
            "question": words(chance, 4),
            "choices": [words(chance, 1) + str(n) for n in range(3)],
            "answer": number % 3,
        }
        for number in range(40)
    ]
    metrics = [
        {"metric": name, "aggregation": "mean", "higher_is_better": True}
        for name in ("acc", "acc_norm")
    ]
    write_task(folder, "choice", rows, num_fewshot=2, fewshot_split="test", metric_list=metrics)
    # A model with random weights writes noise, so the score is whether that has a given letter.
    letter = {"function": "regex", "regex_pattern": "([a-f])", "fallback": "none"}
    write_task(
        folder,
        "generate",
        rows[:16],
        output_type="generate_until",
        doc_to_choice=None,
        doc_to_target="none",
        generation_kwargs={"until": ["z", "0"], "max_gen_toks": 8},
        filter_list=[{"name": "letter", "filter": [letter, {"function": "take_first"}]}],
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    rolling = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    }
    texts = [{"question": words(chance, 40)} for _ in range(4)]
    return write_task(folder, "rolling", texts, doc_to_choice=None, metric_list=None, **rolling)


def write_only_ascii(tensors):
    """Other bytes would make no valid text, which the two decode differently."""
    tensors["lm_head.weight"][128:] = 0


def by_lm_eval(model, source, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, eos_token="<s>")
    backend = HFLM(reference.load(model), tokenizer=tokenizer, device="cpu")
    with chdir(tasks):
        manager = TaskManager(include_path=tasks, include_defaults=False)
        return simple_evaluate(backend, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)[
            "results"
        ]


def test_the_scores_are_those_that_lm_eval_gives(tmp_path, rows, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    source = write_tokenizer(write_tiny_model(tmp_path / "source", "qwen3", edit=write_only_ascii))
    tasks = write_tasks(tmp_path / "tasks")
    verification = {"tasks": [{"name": name} for name in TASKS], "taskPath": str(tasks)}
    job = write_job(
        tmp_path, source, rows, quantization={"scheme": "w4a16"}, verification=verification
    )

    scores = report_in(run_here(job))["tasks"]

    assert [each["metric"] for each in scores if each["isGated"]] == [
        "acc,none",
        "exact_match,letter",
        "word_perplexity,none",
    ]
    assert len(scores) == 2 + 1 + 3
    of_source, of_checkpoint = (
        by_lm_eval(each, source, tasks) for each in (source, tmp_path / "out/model")
    )
    for each in scores:
        name, metric = each["name"], each["metric"]
        assert each["source"] == pytest.approx(of_source[name][metric], rel=1e-3), metric
        # transformers expands the checkpoint's weights in 16 bits, which may change one answer.
        margin = {"rel": 0.02} if name == "rolling" else {"abs": 1.01 / each["questions"]}
        assert each["checkpoint"] == pytest.approx(of_checkpoint[name][metric], **margin), metric
    assert 0 < scores[2]["source"] < 1
    assert any(each["source"] != each["checkpoint"] for each in scores[:3])
