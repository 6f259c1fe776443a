"""Padding that no mask marks is dropped, and no real token goes with it."""

import json

import pytest
from tokenizers import Tokenizer, processors

from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.samples import read_samples
from quantcal_worker.model.source import SourceModel
from tests.support.byte_tokenizer import BOS, ids_of, write_tokenizer
from tests.support.saving import jsonl

EOS, PAD, RESERVED = 257, 258, 259
TEXT = [10, 11, 11, 12]


@pytest.fixture
def reader(tmp_path, model):
    def reader(config, settings=None, change=None):
        """Without `settings` the model has no tokenizer."""
        stated = {"bos_token_id": BOS, "eos_token_id": EOS} | config
        file = model / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | stated))
        if settings is not None:
            tokenizer = Tokenizer.from_file(str(write_tokenizer(model) / "tokenizer.json"))
            tokenizer.add_special_tokens(["</s>", "<pad>", "<reserved>"])
            if change:
                change(tokenizer)
            tokenizer.save(str(model / "tokenizer.json"))
            file = model / "tokenizer_config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | settings))

        def read(*rows, length=500):
            path = tmp_path / "rows.jsonl"
            path.write_bytes(jsonl({"input_ids": r} if isinstance(r, list) else r for r in rows))
            dataset = {"uri": str(path), "samples": len(rows)}
            spec = Spec(model={"uri": str(model)}, dataset=dataset, output={"uri": "unused"})
            source = SourceModel(spec.model, spec.storage)
            return [ids.tolist() for ids in read_samples(spec, source, spec.dataset, length).ids]

        return read

    return reader


@pytest.mark.parametrize(
    ("config", "settings"), [({"pad_token_id": PAD}, None), ({}, {"pad_token": "<pad>"})]
)
def test_the_pad_token_is_dropped_on_either_side_before_the_cut(reader, config, settings, capsys):
    read, row = reader(config, settings), [BOS, *TEXT, EOS]
    padded = [[PAD] * 120 + row, row + [PAD] * 120, [PAD, *row, PAD], row[:3] + [PAD] * 9 + row[3:]]
    assert read(row, *padded, length=8) == [row] * 5
    assert capsys.readouterr().err.count("padding is dropped") == 1


@pytest.mark.parametrize("config", [{"pad_token_id": EOS}, {}, {"eos_token_id": [9, EOS]}])
def test_where_the_eos_pads_the_one_that_ends_the_text_stays(reader, config):
    read, row, chat = reader(config), [BOS, *TEXT, EOS], [BOS, *TEXT, EOS, ord("\n")]
    assert read(row + [EOS] * 50, [EOS] * 50 + row, chat + [EOS] * 50) == [row, row, chat]


def test_a_bos_that_pads_too_stays_only_if_texts_begin_with_it(reader):
    def adds_none(tokenizer):
        tokenizer.post_processor = processors.TemplateProcessing("$A")

    padded, config = [BOS] * 50 + TEXT, {"pad_token_id": BOS}
    assert reader(config, {})(padded) == [[BOS, *TEXT]]
    assert reader(config, {}, adds_none)(padded) == [TEXT]


def test_padding_that_the_model_does_not_name_is_found(reader):
    assert reader({}, {})(TEXT + [0] * 30, TEXT + [RESERVED] * 2) == [TEXT] * 2


def test_a_pad_token_outside_the_vocabulary_is_dropped(reader):
    assert reader({"pad_token_id": 512})([*TEXT, 512, 512]) == [TEXT]


def test_rows_without_padding_keep_every_token(reader, capsys):
    rows = [[EOS, *TEXT, EOS, EOS, *TEXT, EOS], [32] * 40 + TEXT + [45] * 40, [0, *TEXT, 0], [EOS]]
    masked = {"input_ids": [*TEXT, EOS, EOS], "attention_mask": [1] * 6}
    assert reader({"pad_token_id": 0}, {})(*rows, masked) == [*rows, masked["input_ids"]]
    assert capsys.readouterr().err == ""


def test_a_row_of_only_padding_is_bad(reader):
    with pytest.raises(StageError, match="line 1: the row is only padding"):
        reader({"pad_token_id": PAD})([PAD] * 5)


def test_text_that_was_decoded_with_its_padding_loses_it(reader):
    texts = ["<pad>" * 9000 + "<s>Hi</s>", "Hi</s><pad>", "<s><s><s>Hi" + "</s>" * 9]
    read = reader({}, {"pad_token": "<pad>"})
    assert read(*({"text": text} for text in texts)) == [[*ids_of("Hi"), EOS]] * 3


def test_a_tokenizer_s_own_padding_and_truncation_are_not_applied(reader):
    def fixed_length(tokenizer):
        tokenizer.enable_padding(length=16, pad_id=PAD, pad_token="<pad>")
        tokenizer.enable_truncation(16, direction="left")

    read = reader({}, {"model_max_length": 16}, fixed_length)
    assert read({"text": "Hi"}, {"text": "ab" * 50}) == [ids_of("Hi"), ids_of("ab" * 50)]


@pytest.mark.parametrize("bos", ["", "<s>"])
def test_a_rendered_chat_has_the_special_tokens_of_the_chat_itself(reader, bos):
    def adds_both(tokenizer):
        added = [("<s>", BOS), ("</s>", EOS)]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, added)

    template = bos + "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    read = reader({}, {"chat_template": template}, adds_both)
    forms = [{"messages": [{"role": "user", "content": "Hi"}]}]
    forms += [
        {key: start + "[user]Hi"} for key in ("text", "applied_message") for start in ("", bos)
    ]
    expected = ids_of("[user]Hi") if bos else list(b"[user]Hi")
    assert read(*forms, {"text": "Hi"}) == [*[expected] * 5, [*ids_of("Hi"), EOS]]
