"""However the same rows are written and saved, the model gets the same tokens."""

import codecs
import csv
import gzip
import json
import math

import pyarrow
import pytest

from quantcal_worker.dataset.readers import json_values
from tests.support.byte_tokenizer import BOS, ids_of
from tests.support.saving import array, as_text, jsonl, parquet, table, zstd

SYSTEM = "Be brief; be kind."
PAIRS = [
    ('Say "café", then\n\nstop', "café 你好 🙂"),
    ("Add\n\n2,\t2", "4"),
    ("[1]\n\n{x}", "a\\b"),
]


def rendered(request, answer):
    return f"<system>{SYSTEM}<user>{request}<assistant>{answer}"


def turns(request, answer, keys=("role", "content"), roles=("system", "user", "assistant")):
    said = zip(roles, (SYSTEM, request, answer), strict=True)
    return [dict(zip(keys, each, strict=True)) for each in said]


def parts(text):
    return [{"type": "text", "text": line} for line in text.split("\n")]


def alpaca(request, answer, names=("instruction", "input", "output")):
    return dict(zip(names, (*request.split("\n\n"), answer), strict=True)) | {"system": SYSTEM}


SHARE = ("from", "value")
ROW_FORMATS = {
    "text": lambda q, a: {"text": rendered(q, a)},
    "text with BOS": lambda q, a: {"text": "<s>" + rendered(q, a)},
    "applied_message": lambda q, a: {"applied_message": "<s>" + rendered(q, a), "text": "no"},
    "input_ids": lambda q, a: {"input_ids": ids_of(rendered(q, a))},
    "padded input_ids": lambda q, a: {
        "input_ids": [0, *ids_of(rendered(q, a))],
        "attention_mask": [0] + [1] * len(ids_of(rendered(q, a))),
    },
    "messages": lambda q, a: {"id": 7, "prompt": q, "messages": turns(q, a)},
    "messages, two systems": lambda q, a: {"system_prompt": "no", "messages": turns(q, a)},
    "system_prompt": lambda q, a: {"system_prompt": SYSTEM, "messages": turns(q, a)[1:]},
    "content parts": lambda q, a: {
        "messages": [turn | {"content": parts(turn["content"])} for turn in turns(q, a)]
    },
    "ShareGPT": lambda q, a: {"conversations": turns(q, a, SHARE, ("system", "human", "gpt"))},
    "ShareGPT, other roles": lambda q, a: {
        "system": SYSTEM,
        "conversations": turns(q, a, SHARE, ("", "User", "chatgpt"))[1:],
    },
    "messages and response": lambda q, a: {"messages": turns(q, a)[:2], "response": a},
    "messages and its completion": lambda q, a: {
        "messages": turns(q, a)[:2],
        "completion": turns(q, a)[2:],
    },
    "messages that hold the response": lambda q, a: {"messages": turns(q, a), "response": a},
    "input_ids with two BOS": lambda q, a: {"input_ids": [BOS, *ids_of(rendered(q, a))]},
    "conversation": lambda q, a: {"conversation": turns(q, a)},
    "Alpaca": lambda q, a: alpaca(q, a) | {"text": "Below is an instruction"},
    "Alpaca, no input": lambda q, a: {"system": SYSTEM, "instruction": q, "input": "", "output": a},
    "question and context": lambda q, a: alpaca(q, a, ("question", "context", "answer")),
    "typed keys": lambda q, a: {"messages": turns(q, a, ("Role", "Content"))},
    "system in parts": lambda q, a: {"system": parts(SYSTEM), "messages": turns(q, a)[1:]},
    "Dolly": lambda q, a: alpaca(q, a, ("instruction", "context", "response")),
    "prompt": lambda q, a: {"system": SYSTEM, "prompt": q, "completion": a},
    "prompt as messages": lambda q, a: {"prompt": turns(q, a)[:2], "completion": turns(q, a)[2:]},
    "input and output": lambda q, a: {"system_prompt": SYSTEM, "input": q, "output": a},
    "typed headings": lambda q, a: {"System Prompt": SYSTEM, "Question ": q, "ANSWER": a},
    "column of text": lambda q, a: {"text": "no", "Body": rendered(q, a)},
    "column of messages": lambda q, a: {"text": "no", "Body": turns(q, a)},
    "column of named messages": lambda q, a: {"Body": [{"name": "x"} | t for t in turns(q, a)]},
    "column of ids": lambda q, a: {"text": "no", "Body": ids_of(rendered(q, a))},
}


def crlf(content):
    return content.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def utf16(content, order="le"):
    return ("\ufeff" + crlf(content).decode()).encode(f"utf-16-{order}")


FILE_FORMATS = {
    "a.jsonl": jsonl,
    "a.json": array,
    "a.csv": table,
    "a.parquet": parquet,
    "cells as text.parquet": lambda rows: parquet(as_text(rows)),
    "pandas.csv": lambda rows: table(rows, cell=repr),
}
SPELLINGS = {
    "a.tsv": lambda rows: table(rows, delimiter="\t"),
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows)),
    "a.json.zst": lambda rows: zstd(array(rows)),
    "a.csv.gz": lambda rows: gzip.compress(table(rows)),
    "members.jsonl.gz": lambda rows: b"".join(gzip.compress(jsonl([row])) for row in rows),
    "frames.jsonl.zstd": lambda rows: b"".join(zstd(jsonl([row])) for row in rows),
    "groups.parquet.gzip": lambda rows: parquet(rows, row_group_size=2, compression="gzip"),
    "A.JSONL": jsonl,
    "A.CSV.GZ": lambda rows: gzip.compress(table(rows)),
    "100% [final] #2?.ndjson": jsonl,
    "lines.json": jsonl,
    "pretty.json": lambda rows: crlf(array(rows, indent=2)),
    "pretty values.json": lambda rows: jsonl(rows, indent=2),
    "one line.json": lambda rows: jsonl(rows).replace(b"\n", b""),
    "bom.jsonl": lambda rows: codecs.BOM_UTF8 + crlf(jsonl(rows)),
    "joined.jsonl": lambda rows: b"".join(codecs.BOM_UTF8 + jsonl([row]) for row in rows),
    "powershell.jsonl": lambda rows: utf16(jsonl(rows)),
    "powershell.json": lambda rows: utf16(array(rows, indent=4), "be"),
    "powershell.csv": lambda rows: utf16(b"#TYPE Object\n" + table(rows, quoting=csv.QUOTE_ALL)),
    "blank lines.jsonl": lambda rows: b"\n \n" + jsonl(rows).replace(b"\n", b"\n\n"),
    "no last newline.jsonl": lambda rows: jsonl(rows).rstrip(),
    "old mac.jsonl": lambda rows: jsonl(rows).replace(b"\n", b"\r"),
    "excel.csv": lambda rows: codecs.BOM_UTF8 + crlf(table(rows)) + b",,\r\n",
    "semicolons.csv": lambda rows: b"sep=;\r\n" + table(rows, delimiter=";"),
    "tabs.csv": lambda rows: table(rows, delimiter="\t"),
    "title.csv": lambda rows: b"Our prompts,,\n\n" + table(rows),
    "title like a column.csv": lambda rows: b"Text\n" + table([{"id": 1} | row for row in rows]),
    "joined.csv": lambda rows: b"".join(table([row]) for row in rows),
}


def test_every_row_format_file_format_and_spelling_gives_the_same_tokens(read, save):
    expected = [ids_of(rendered(*pair)) for pair in PAIRS]
    cases = [(form, name) for form in ROW_FORMATS for name in FILE_FORMATS]
    cases += [(form, name) for form in ("text", "ShareGPT", "Alpaca") for name in SPELLINGS]
    wrong = {}
    for form, name in cases:
        path = save(
            {name: (FILE_FORMATS | SPELLINGS)[name]([ROW_FORMATS[form](*pair) for pair in PAIRS])}
        )
        try:
            got = read(path, column="body" if form.startswith("column") else None)
        except Exception as error:
            got = error
        if got != expected:
            wrong[form, name] = got
    assert wrong == {}


def test_plain_text_has_a_row_on_each_line(read, save):
    lines = ["One, two; three", ' "quoted" \u2028 é']
    content = "\n\n".join(lines).encode()
    for name, saved in {
        "a.txt": content,
        "b.TXT": utf16(content),
        "c.txt.zst": zstd(content),
    }.items():
        assert read(save({name: saved})) == [ids_of(line) for line in lines]
    assert read(save({"a.json": array(lines)})) == [ids_of(line) for line in lines]
    assert read(save({"a.md": content}), format="text") == [ids_of(line) for line in lines]


@pytest.mark.parametrize("write", [jsonl, parquet])
def test_the_nan_of_an_empty_cell_is_not_a_word(read, save, write):
    path = save(
        {f"a.{write.__name__}": write([{"instruction": "a", "input": math.nan, "output": "b"}])}
    )

    assert read(path) == [ids_of("<user>a<assistant>b")]


@pytest.mark.parametrize("write", [array, jsonl, parquet])
def test_format_names_what_the_extension_does_not(read, save, write):
    name = "json" if write is array else write.__name__

    assert read(save({"rows": write([{"text": "a"}])}), format=name) == [ids_of("a")]


def test_a_fault_in_a_json_array_after_the_last_row_in_use_does_no_harm(read, save):
    path = save({"a.json": b'["a", "b", oops, "c"]'})

    assert read(path, samples=2) == [ids_of("a"), ids_of("b")]


def test_brackets_in_a_string_are_not_nesting(read, save, monkeypatch):
    texts = ['\\"' + "[" * 600 + "\\", "{" * 600]
    monkeypatch.setattr(json_values, "_BLOCK", 7)

    assert read(save({"a.json": array(texts)}), length=999) == [*map(ids_of, texts)]


def test_an_empty_shard_is_passed_over(read, save):
    assert read(save({"a.json": b"", "b.jsonl": b"", "c.json": array(["a"])})) == [ids_of("a")]


def test_numbers_in_a_json_array_are_those_of_json_lines(read, save):
    row = tool_chat({"name": "f"}, {"a": 2**70, "b": 0.1, "c": 1e22, "d": 1.0})

    assert read(save({"a.json": array([row])})) == read(save({"a.jsonl": jsonl([row])}))


def test_tools_and_their_calls_reach_the_template_as_objects(read, save):
    tools = [{"name": "add", "parameters": {"a": "int"}}, {"name": "now"}]
    expected = ids_of(
        '<tools>[{"name": "add", "parameters": {"a": "int"}}, {"name": "now"}]<effort>low<think>'
        '<user>Hi<assistant>add{"a": 1}<tool>2'
    )
    call = {"name": "add", "arguments": '{"a": 1}'}
    openai = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    share_gpt = [
        {"from": "human", "value": "Hi"},
        {"from": "function_call", "value": json.dumps(call | {"arguments": {"a": 1}})},
        {"from": "observation", "value": "2"},
    ]
    anthropic = [
        {"role": "user", "content": parts("Hi")},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "content": "2"}]},
    ]
    settings = {"reasoning_effort": "low", "apply_chat_template_kwargs": {"enable_thinking": True}}
    for row in (
        {"messages": openai, "tools": tools},
        {"messages": anthropic, "tools": tools},
        {"conversations": share_gpt, "tools": json.dumps(tools)},
    ):
        for name, write in FILE_FORMATS.items():
            assert read(save({name: write([row | settings])})) == [expected], name


def tool_chat(tool, arguments):
    call = {"type": "function", "function": {"name": tool["name"], "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


def test_rows_that_have_been_through_arrow_lose_the_nulls_and_the_order_that_it_gave_them(
    read, save, chat_model
):
    city = {"properties": {"city": {"type": "string"}}}
    days = {"properties": {"days": {"type": "integer", "default": 1}}}
    rows = [
        tool_chat({"name": "find", "parameters": city}, {"city": "Oslo"}),
        tool_chat({"name": "wait", "description": "Waits.", "parameters": days}, {"days": 2}),
    ]
    expected = [
        chat_model[2].apply_chat_template(row["messages"], tools=row["tools"])["input_ids"]
        for row in rows
    ]
    exported = pyarrow.Table.from_pylist(rows).to_pylist()
    assert exported != rows
    for name, write in FILE_FORMATS.items():
        assert read(save({name: write(rows)})) == expected, name
        assert read(save({name: write(exported)})) == expected, name


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_a_null_that_the_chat_itself_has_stays(read, save, encode):
    tool = {"name": "f", "parameters": {"properties": {"b": {"default": None}}}}
    row = tool_chat(tool, encode({"b": None, "a": 1}))
    text = f'<tools>{json.dumps(row["tools"])}<user>Hi<assistant>f{{"b": null, "a": 1}}'

    assert read(save({"a.jsonl": jsonl([row])})) == [ids_of(text)]


def test_other_names_for_tools_arguments_and_variables_give_the_same_tokens(read, save):
    tool = {"name": "f", "parameters": {"type": "object"}}
    usual = tool_chat(tool, {"a": 1}) | {"apply_chat_template_kwargs": {"enable_thinking": True}}
    call = {"role": "assistant", "function_call": {"name": "f", "parameters": '{"a": 1}'}}
    other = {
        "messages": [usual["messages"][0], call],
        "functions": [{"parameters": json.dumps(tool["parameters"]), "name": "f"}],
        "chat_template_kwargs": {"enable_thinking": True},
    }
    text = f'<tools>{json.dumps(usual["tools"])}<think><user>Hi<assistant>f{{"a": 1}}'

    assert read(save({"a.jsonl": jsonl([usual, other])})) == [ids_of(text)] * 2


def test_a_column_of_messages_takes_no_answer_from_beside_it(read, save):
    row = {"messages": [{"role": "user", "content": "a"}], "response": "b"}

    assert read(save({"a.jsonl": jsonl([row])}), column="messages") == [ids_of("<user>a")]


@pytest.mark.parametrize(
    "beside", [{"answer": ["42"]}, {"answer": True}, {"output": [1, 2]}, {"functions": ["mul"]}]
)
def test_a_field_beside_the_messages_that_is_no_turn_and_no_tool_is_ignored(read, save, beside):
    row = {"messages": [{"role": "user", "content": "a"}]} | beside

    assert read(save({"a.jsonl": jsonl([row])})) == [ids_of("<user>a")]


def test_a_table_may_mix_row_formats(read, save):
    rows = [{"messages": None, "text": "a"}, {"messages": [{"role": "user", "content": "b"}]}]
    for name in ("a.parquet", "a.csv", "a.jsonl"):
        assert read(save({name: FILE_FORMATS[name](rows)})) == [ids_of("a"), ids_of("<user>b")]


def test_a_json_array_reads_the_same_wherever_a_block_ends(read, save, monkeypatch):
    rows = [
        {"text": f'é🙂\\ud83d\\🙂"{n}', "score": -1.5, "n": [1e-5, True, None]} for n in range(9)
    ]
    path = save({"a.json": array(rows, indent=1)})
    for size in range(1, 40):
        monkeypatch.setattr(json_values, "_BLOCK", size)
        assert read(path) == [ids_of(row["text"]) for row in rows]
