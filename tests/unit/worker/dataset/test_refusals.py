"""What cannot be read, or could be read in two ways, is refused with its place and its cause."""

import gzip
import json

import pytest
from pydantic import ValidationError

from quantcal_api.spec import Dataset, HeldOut
from quantcal_worker.dataset import limits
from tests.support.byte_tokenizer import ids_of
from tests.support.jobs import write_job
from tests.support.saving import array, jsonl, parquet, table, zstd

GOOD = {"text": "fine"}
HI = [{"role": "user", "content": "Hi"}]


def test_the_same_rows_are_accepted_in_any_form_and_a_bad_one_is_named_before_any_gpu_starts(
    quantcal, chat_model, tmp_path, save
):
    def run(command, name, content):
        job = write_job(tmp_path, chat_model[1].uri, save({name: content}))
        return quantcal(*command.split(), job)

    forms = [{"text": "<user>Hi"}, {"messages": HI}]
    forms.append({"conversations": [{"from": "human", "value": "Hi"}]})
    plans = [
        run("plan --json", name, write([row]))
        for row in forms
        for name, write in (("a.jsonl", jsonl), ("a.parquet", parquet))
    ]
    assert len({json.loads(plan.stdout)["fingerprint"] for plan in plans}) == 1
    assert json.loads(plans[0].stdout)["tokens"] == len(ids_of("<user>Hi"))

    bad = run("run", "a.jsonl", jsonl([GOOD, {"messages": [{"role": "user"}]}]))
    assert bad.exit_code == 2
    assert "a.jsonl, line 2: `messages` must be a list" in bad.stderr
    assert not (tmp_path / "out").exists()


FILES = {
    "a.jsonl": (b'{"text": "a",\n{"text": "b"}', "a.jsonl, line 1: the row is not valid JSON"),
    "a.json": (array([GOOD, {"text": 1}], indent=1), "a.json, row 2: `text` must be a string"),
    "b.json": (b'[{"text": "a"},\n{"text": b}]', "b.json, row 2: the row is not valid JSON"),
    "c.json": (
        b'[{"text": "a"}',
        "row 2: the row is not valid JSON (Expecting value)",
    ),
    "d.json": (b'["a", "b"]\n["c", "d"]', "something follows the array"),
    "e.json": (array({"data": [GOOD]}), "the rows are inside `data`"),
    "f.json": (b"[]", "has no rows"),
    "g.jsonl": (b"", "has no rows"),
    "h.jsonl": (jsonl([GOOD]).decode().encode("utf-16-le"), "save it as UTF-8"),
    "j.jsonl": (b'{"text": "\\ud83d"}', "line 1: the text holds '\\ud83d', an unpaired UTF-16"),
    "g.json": (array([GOOD, {"text": "\ud83d!"}]), "row 2: the text holds '\\ud83d'"),
    "i.json": ('["a", "café"]'.encode("cp1252"), "row 2: the row is not UTF-8 text"),
    "m.jsonl": (array([GOOD]), "begins as an array or indented JSON: set `format` to json"),
    "n.jsonl": (jsonl([GOOD], indent=1), "begins as an array or indented JSON"),
    "f.txt": ("one\ntwo".encode("utf-32"), "save it as UTF-8"),
    "g.txt": ("one\ntwo".encode("utf-16-be"), "save it as UTF-8"),
    "h.txt": (gzip.compress(b"one"), "end its name in .gz or .zst"),
    "i.txt": (b"version https://git-lfs.github.com/spec/v1", "run git lfs pull"),
    "a.txt.gz": (b"one\ntwo", "is damaged, cut short or misnamed"),
    "a.jsonl.gz": (gzip.compress(jsonl([GOOD]))[:-9], "is damaged, cut short or misnamed"),
    "a.jsonl.zst": (zstd(jsonl([GOOD]))[:-3], "is damaged, cut short or misnamed"),
    "a.parquet": (parquet([GOOD, {"text": None}]), "a.parquet, row 2: `text` is null"),
    "b.parquet": (parquet([GOOD])[:-9], "cannot be read as Parquet"),
    "c.parquet": (parquet([{"id": 1, "body": "a"}]), "the data has id, body: set `column`"),
    "a.csv": (b'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: the row has 3 cells and the header 2"),
    "b.csv": (b'id,text\n1,"a\n2,b\n', "b.csv, line 2: the row is not valid CSV"),
    "c.csv": (b"1,Once upon a time\n", "the first line must name the columns"),
    "d.csv": (b"text,Text\na,b\n", "two columns named `text`"),
    "e.csv": ("text\ncafé".encode("cp1252"), "line 2: the row is not UTF-8 text"),
    "f.csv": (table([{"messages": '[{"role": '}]), "`messages` holds text that is not valid JSON"),
    "g.csv": (b"id,text,\n1,hello, world\n", "line 2: the row has 3 cells and the header 2"),
    "h.csv": (table([{"messages": f"[{HI[0]}\n {HI[0]}]"}]), "an array as NumPy prints it"),
    "k.jsonl": (jsonl([{"prompt": " ", "completion": "", "system": "a"}]), "the row is empty"),
    "l.jsonl": (jsonl([{"prompt": "a", "completion": float("nan")}]), "`completion` is null"),
    "a.tsv": (b'id\ttext\n1\t"a\n2\tb\nc', "a.tsv, line 2: the row is not valid CSV"),
    "b.tsv": (b'id\ttext\n1\t"a\n2\tb\n3\t6 ft 2"', "line 2: a quote joins 3 lines"),
    "c.tsv": (b'id\ttext\n1\t"Hello" she said', "line 2: the row is not valid CSV"),
    "c.txt": (b"Prompt\tResponse\tSource URL\na\tb\tc", "begins as a table"),
    "d.txt": (b'"id","text"\n1,a', "begins as a table"),
    "e.txt": (array(["a", "b"], indent=1), "begins as JSON"),
    "a.txt": (jsonl([GOOD]), "begins as JSON: set `format` to json or text"),
    "b.txt": (b"prompt\tcompletion\na\tb", "begins as a table: set `format` to csv or text"),
    "a.dat": (b"Some words", "does not tell its format: set `format`"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_bad_or_ambiguous_file(refused, save, name):
    content, words = FILES[name]
    assert words in refused(save({name: content}))


@pytest.mark.parametrize("printed", ["[100 101 102]", "[  0   1 ... 998 999]"])
def test_ids_as_numpy_prints_them_are_not_taken_for_text(refused, save, printed):
    assert "as NumPy prints it" in refused(save({"a.csv": table([{"x": printed}])}), column="x")


def test_a_tokenizer_without_its_vocabulary_is_refused(quantcal, job, model, rows):
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": "<|endoftext|>{{ messages }}"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    rows.write_bytes(jsonl([{"messages": HI}]))

    result = quantcal("plan", job())

    assert (result.exit_code, "has no vocabulary" in result.stderr) == (2, True)


def test_a_template_that_drops_tool_calls_is_warned_of_once(
    read, save, chat_model, monkeypatch, capsys
):
    call = {"role": "assistant", "tool_calls": [{"name": "add"}]}
    path = save({"a.jsonl": jsonl([{"messages": [*HI, call]}] * 2)})
    read(path)
    assert capsys.readouterr().err == ""

    monkeypatch.setattr(chat_model[2], "chat_template", "{{ messages[0].content }}")
    read(path)
    assert capsys.readouterr().err.count("leaves out tool calls") == 1


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"apply_chat_template_kwargs": {"chat_template": "x"}}, "may not set `chat_template`"),
        ({"apply_chat_template_kwargs": {"tokenize": True}}, "may not set `tokenize`"),
        ({"apply_chat_template_kwargs": {"bos_token": ""}}, "may not set `bos_token`"),
        ({"messages": [{"role": "Ann", "content": "a"}]}, "the role 'Ann' is not user"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "the model takes no images",
        ),
        ({"messages": [*HI, {"role": "gpt", "content": None}]}, "message 2 has no content"),
        ({"messages": [{"role": "user", "content": "<s><user>Hi"}]}, "a chat template already"),
        ({"tools": [{"a": nested(100)}]}, "nested more than 100 levels"),
    ],
)
def test_a_bad_chat(refused, save, fields, words):
    assert words in refused(save({"a.jsonl": jsonl([{"messages": HI} | fields])}))


def test_a_row_past_a_limit_is_refused_in_every_format(refused, save, monkeypatch):
    for name in ("a.json", "a.jsonl"):
        deep = b'{"text": ' + b"[" * 100_000
        assert limits.TOO_DEEP in refused(save({name: b"[" * (name == "a.json") + deep}))
    monkeypatch.setattr(limits, "MESSAGES", 2)
    assert "more than 2 messages" in refused(save({"a.jsonl": jsonl([{"messages": HI * 3}])}))
    monkeypatch.setattr(limits, "ROW_SIZE", 1000)
    for name, write in {"json": array, "jsonl": jsonl, "csv": table, "parquet": parquet}.items():
        path = save({f"a.{name}": write([{"text": "a" * 1500}])})
        assert limits.ROW_TOO_LARGE in refused(path), name


def test_a_decompression_bomb_is_refused(refused, save, monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 2**20)
    bomb = zstd(b" " * 2**20 + b"\n") * 100
    assert "as a decompression bomb does" in refused(save({"a.jsonl.zst": bomb}))
    # Short lines would take long to reach that size.
    monkeypatch.setattr(limits, "BLANK_LINES", 10)
    assert "line 2: more than 10 blank lines" in refused(save({"a.txt": b"a" + b"\n" * 99}))


def test_only_the_start_of_a_huge_row_is_tokenized(read, save, chat_model, monkeypatch):
    tokenizer, sizes = chat_model[2], []
    encode = tokenizer.encode

    def measured(text, **options):
        sizes.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", measured)
    assert read(save({"a.txt": b"abc" * 10**6}), length=31) == [ids_of("abc" * 10)]
    assert sum(sizes) < 10_000


@pytest.mark.parametrize("rows", [Dataset, HeldOut])
@pytest.mark.parametrize("field", ["samples", "seed", "maxLength"])
def test_true_is_not_a_number(rows, field):
    with pytest.raises(ValidationError, match="must be a whole number, not true"):
        rows.model_validate({"uri": "a", field: True})
