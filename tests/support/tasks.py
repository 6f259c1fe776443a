"""Writes lm-eval tasks as a user would. Their questions are made up by rule."""

import json

import yaml

CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def write_task(folder, name, rows, text="", **settings):
    """`text` is added to the YAML as it is."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
    config = {"task": name, "test_split": "test"} | data | CHOICE | settings
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(kept) + text)
    return folder


def questions(count, hard=0):
    """The right choice is always "a". The first `hard` questions have a "!"."""
    return [
        {"question": f"number {n}{'!' * (n < hard)}", "choices": ["b", "a"], "answer": 1}
        for n in range(count)
    ]
