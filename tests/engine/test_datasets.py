"""Datasets with a real model's tokenizer and template, against transformers' own result."""

import json

from transformers import AutoTokenizer

from benchmarks.divergence import MODEL
from quantcal_api.spec import Spec
from quantcal_worker.dataset.samples import read_samples
from quantcal_worker.source.model import SourceModel
from tests.support.checkout import ROOT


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
