"""Reads datasets with a real tokenizer and chat template, and compares with transformers."""

import json

from transformers import AutoTokenizer

from benchmarks.divergence import MODEL
from quantcal_api.spec import Spec
from quantcal_worker.dataset.samples import read_samples
from quantcal_worker.model.source import SourceModel
from quantcal_worker.stages.check import check
from tests.support.checkout import ROOT
from tests.support.jobs import load_spec, write_job
from tests.support.models import write_tiny_model


def test_a_real_tokenizer_gives_what_transformers_does_wherever_a_row_is_cut(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prose = (ROOT / "README.md").read_text() * 20
    # So few tokens that the first guess at how much to tokenize is too short.
    sparse = ("=" * 64 + "\n") * 3000
    chat = [{"role": "user", "content": "Summarize"}, {"role": "assistant", "content": prose}]
    templated = tokenizer.apply_chat_template(chat, tokenize=False)
    rows = [{"text": prose}, {"text": sparse}, {"messages": chat}, {"applied_message": templated}]
    expected = [tokenizer.encode(prose), tokenizer.encode(sparse)]
    expected += [tokenizer.apply_chat_template(chat)["input_ids"]] * 2

    path = tmp_path / "rows.json"
    path.write_text(json.dumps(rows))
    dataset = {"uri": str(path), "samples": len(rows)}
    spec = Spec(model={"uri": f"hf://{MODEL}"}, dataset=dataset, output={"uri": "unused"})
    source = SourceModel(spec.model, spec.storage)
    for length in (1, 100, 2048):
        samples = read_samples(spec, source, spec.dataset, length).ids
        assert [sample.tolist() for sample in samples] == [ids[:length] for ids in expected]


def test_text_messages_and_ids_of_one_prompt_give_the_same_tokens(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    text = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    ids = AutoTokenizer.from_pretrained(MODEL).encode(text)
    rows = [{"messages": messages}, {"text": text}, {"input_ids": ids}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    job = check(load_spec(write_job(tmp_path, f"hf://{MODEL}", "rows.jsonl")))
    assert [sample.ids.tolist() for sample in job.samples] == [ids] * 3
    assert len(job.plan.commit) == 40


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{{ 'On ' + strftime_now('%B %d, %Y') + ': ' + messages[0].content }}"

    def widen(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name].new_zeros(len(tokenizer), tensors[name].shape[1])

    model = write_tiny_model(tmp_path / "source", "llama", edit=widen, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(model)
    (tmp_path / "rows.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    (sample,) = check(load_spec(write_job(tmp_path, model, "rows.jsonl"))).samples
    assert tokenizer.decode(sample.ids) == "On January 01, 2025: Hi"
