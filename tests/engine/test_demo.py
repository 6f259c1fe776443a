"""The README's demo, and the other tests that need a real model from the Hub."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.divergence import MODEL, log_probabilities, mean_kl, perplexity, source_model
from quantcal_worker.errors import StageError
from quantcal_worker.jobfile import load_spec
from quantcal_worker.planning.held_out import choose_rows
from quantcal_worker.source.model import SourceModel
from quantcal_worker.stages.prepare import check
from tests.support import serving
from tests.support.jobs import artifact, run_command, write_job
from tests.support.models import write_tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "laptop"


def test_the_demo_ends_with_a_verified_checkpoint_whose_figures_are_true(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "demo", ignore=shutil.ignore_patterns("out"))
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
    held_out = [ids.tolist() for ids in check(load_spec(tmp_path / "demo/job.yaml")).held_out]
    with serving.serve(output / "model", "cpu", dtype="float32", max_logprobs=-1) as llm:
        assert serving.loaded_scales(llm) == serving.written_scales(output / "model")
        logprobs = serving.next_token_logprobs(llm, [prompt])
        served = serving.predictions(llm, held_out)["model"]
    assert tokenizer.decode(logprobs[0].argmax()) == " Paris"
    assert logprobs[0].max().exp() > 0.9

    exact = log_probabilities(source_model(), held_out)
    report = json.loads((output / "report.json").read_text())
    assert report["method"]["rows"] == "unused"
    assert report["basePerplexity"] == pytest.approx(perplexity(exact, held_out), rel=0.01)
    assert report["perplexity"] == pytest.approx(perplexity(served, held_out), rel=0.01)
    assert report["kl"] == pytest.approx(mean_kl(exact, served), rel=0.15)


def test_text_messages_and_ids_of_one_prompt_give_the_same_tokens(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    ids = AutoTokenizer.from_pretrained(MODEL).encode(text)
    rows = [{"messages": messages}, {"text": text}, {"input_ids": ids}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    job = check(load_spec(write_job(tmp_path, f"hf://{MODEL}", "rows.jsonl")))
    assert [sample.tolist() for sample in job.samples] == [ids] * 3
    assert len(job.plan.commit) == 40


def test_with_no_dataset_a_checkpoint_is_measured_on_the_built_in_texts(tmp_path, rows):
    spec = load_spec(write_job(tmp_path, f"hf://{MODEL}", rows)).changed(dataset=None)
    held_out = choose_rows(spec, SourceModel(spec.model, spec.storage), [])
    assert (held_out.origin, len(held_out.samples)) == ("built-in", 8)
    assert (
        AutoTokenizer.from_pretrained(MODEL).decode(held_out.samples[0]).startswith("The harbour")
    )


def test_a_hub_model_that_does_not_exist_is_bad_input(tmp_path, rows):
    with pytest.raises(StageError, match=f"cannot find hf://{MODEL}-x") as caught:
        check(load_spec(write_job(tmp_path, f"hf://{MODEL}-x", rows)))
    assert caught.value.cause.exit_code == 2


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{{ 'On ' + strftime_now('%B %d, %Y') + ': ' + messages[0].content }}"
    model = write_tiny_model(tmp_path / "source", "llama", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    (tmp_path / "rows.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    (sample,) = check(load_spec(write_job(tmp_path, model, "rows.jsonl"))).samples
    assert tokenizer.decode(sample) == "On January 01, 2025: Hi"
