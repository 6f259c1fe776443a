"""Whatever a file holds, reading it gives samples or InvalidDataset. The seeds are fixed."""

import gzip
import random

import pytest

from quantcal_worker.common.errors import StageError
from tests.support.saving import array, jsonl, parquet, table, zstd

ROUNDS = 60
CALL = {"function": {"name": "f", "arguments": "{}"}}
ROWS = [
    {"messages": [{"role": "user", "content": "é"}, {"role": "gpt", "tool_calls": [CALL]}]},
] * 3
SIGNS = [b'"', b"\\", b"\n", b"\r", b"\0", b"[", b"]", b"{", b"}", b",", b"\xff\xfe", b"9" * 5000]
KEYS = [
    *("text", "messages", "conversations", "input_ids", "attention_mask", "instruction", "input"),
    *("output", "prompt", "completion", "history", "system", "tools", "reasoning_effort", "role"),
    *("apply_chat_template_kwargs", "content", "tool_calls", "function", "name", "arguments"),
    *("self", "conversation", "type", "from", "value", "documents", "continue_final_message"),
]
ATOMS = [None, True, 0, 1, -1, 2**70, 0.5, float("nan"), "", " ", "user", "function_call", "\ud800"]
ATOMS += ["[", "{}", "[1, 2]", "{1: {2}}", "[{1: 2}]", "[{'role': b''}]", ROWS[0]["messages"], CALL]


def survives(read, path, chance):
    options = {"seed": chance.choice([None, 1]), "skip_bad_rows": chance.random() < 0.5}
    try:
        samples = read(path, column=chance.choice([None, None, None, "prompt"]), **options)
    except StageError as error:
        return error.cause == "InvalidDataset" and path.name in str(error)
    return bool(samples) and all(samples)


def damaged(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(content) + 1)
        piece = chance.choice([b"", chance.choice(SIGNS), chance.randbytes(1), chance.randbytes(1)])
        content[at : at + chance.choice([0, 1, 1, 1, 9, 10**6])] = piece
    return bytes(content)


FILES = {
    "a.jsonl": jsonl(ROWS),
    "a.json": array(ROWS, indent=1),
    "a.csv": table([row | {"id": 1} for row in ROWS]),
    "a.txt": "one\ntwo\n".encode("utf-16"),
    "a.parquet": parquet(ROWS, row_group_size=2),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS), mtime=0),
    "a.json.zst": zstd(array(ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_never_ends_in_a_traceback(read, tmp_path, name):
    for seed in range(ROUNDS):
        chance = random.Random(f"{name} {seed}")
        (tmp_path / name).write_bytes(damaged(FILES[name], chance))
        assert survives(read, tmp_path / name, chance), seed


def value(chance, depth):
    kind = chance.randrange(4) if depth else 0
    if kind < 2:
        return chance.choice(ATOMS)
    items = [value(chance, depth - 1) for _ in range(chance.randrange(4))]
    return items if kind == 2 else {chance.choice(KEYS): item for item in items}


def test_a_row_of_any_shape_never_ends_in_a_traceback(read, tmp_path):
    for seed in range(ROUNDS * 5):
        chance = random.Random(seed)
        odd = {chance.choice(KEYS): value(chance, 3) for _ in range(chance.randint(1, 6))}
        pair = {"prompt": "a", "completion": "b"}
        row = chance.choice([odd, pair | odd, {"messages": [ROWS[0]["messages"][1] | odd]}])
        (tmp_path / "a.json").write_bytes(array([row]))
        assert survives(read, tmp_path / "a.json", chance), seed
