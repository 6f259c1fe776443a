"""Runs the README's demo, on a real model from the Hub."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.divergence import MODEL, log_probabilities, mean_kl, perplexity
from quantcal_worker.stages.check import check
from tests.support import serving
from tests.support.checkout import ROOT
from tests.support.jobs import artifact, load_spec, report_in, run_command

EXAMPLE = ROOT / "examples" / "laptop"


def test_the_demo_ends_with_a_verified_checkpoint_whose_figures_are_true(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "demo", ignore=shutil.ignore_patterns("out"))
    # Every probability of every position is compared below, so the gate gets only the spare rows.
    job = yaml.safe_load((EXAMPLE / "job.yaml").read_text())
    job["spec"].setdefault("verification", {})["dataset"] = {"uri": "prompts.jsonl", "samples": 4}
    (tmp_path / "demo" / "job.yaml").write_text(yaml.safe_dump(job))
    result = run_command("run", "--overwrite", tmp_path / "demo" / "job.yaml")
    output = tmp_path / "demo" / "out"
    assert result.stderr.count("Calibrating tokens: ") > 2
    assert result.stdout.startswith("Verdict:    passed\nAccuracy:   KL 0.0")
    assert f"Artifacts:  {output}/calibration\nCheckpoint: {output}/model (" in result.stdout
    assert result.stdout.endswith(f"Report:     {output}/report.html\n")
    assert len(artifact(output, "activation_stats.json")) == 30 * (4 + 2)
    source = Path(snapshot_download(MODEL, allow_patterns="tokenizer*"))
    assert (output / "model/tokenizer.json").read_bytes() == (
        source / "tokenizer.json"
    ).read_bytes()

    tokenizer = AutoTokenizer.from_pretrained(output / "model")
    # Asked as a chat, as it was tuned to be, the model is sure of the answer.
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(f"{chat}The capital of France is")
    checked = check(load_spec(tmp_path / "demo/job.yaml"))
    held_out = [row.ids.tolist() for row in checked.held_out]
    calibrated = [row.ids.tolist() for row in checked.samples]
    with serving.serve(output / "model", "cpu", dtype="float32", max_logprobs=-1) as llm:
        assert serving.loaded_scales(llm) == serving.written_scales(output / "model")
        logprobs = serving.next_token_logprobs(llm, [prompt])
        served = serving.predictions(llm, held_out)["model"]
    assert tokenizer.decode(logprobs[0].argmax()) == " Paris"
    assert logprobs[0].max().exp() > 0.9

    source = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    judged = past_the_system_prompt(held_out, calibrated)
    exact, served = log_probabilities(source, held_out)[judged], served[judged]
    actual = [[0, *torch.tensor([token for ids in held_out for token in ids[1:]])[judged].tolist()]]
    report = report_in(output)
    assert (report["method"]["rows"], report["served"]) == ("own", True)
    assert report["basePerplexity"] == pytest.approx(perplexity(exact, actual), rel=0.01)
    assert report["perplexity"] == pytest.approx(perplexity(served, actual), rel=0.01)
    assert report["kl"] == pytest.approx(mean_kl(exact, served), rel=0.15)


def past_the_system_prompt(rows, calibrated):
    """Says for each predicted token whether it comes after the start that its row shares."""
    judged = []
    for row in rows:
        others = [other for other in rows + calibrated if other != row]
        shared = max(n for n in range(len(row)) for other in others if other[:n] == row[:n])
        judged += [shared < 16 or place >= shared for place in range(1, len(row))]
    assert not all(judged)
    return torch.tensor(judged)
