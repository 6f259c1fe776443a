"""What needs a real model from the Hub, or its tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from benchmarks.divergence import MODEL
from quantcal_worker.errors import StageError
from quantcal_worker.planning.held_out import choose_rows
from quantcal_worker.source.model import SourceModel
from quantcal_worker.stages.prepare import check
from tests.support.jobs import load_spec, write_job
from tests.support.models import write_tiny_model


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
