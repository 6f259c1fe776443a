"""JSON files as Python's own `json.dump` writes them, wherever a block of the reader ends."""

import io
import json
from types import SimpleNamespace

import pytest

from quantcal_worker.dataset.readers import json_values

ROWS = [
    {"text": 'a "quoted" ] and a \\', "junk": "\ud83d"},
    {"text": "\N{GRINNING FACE}", "n": [-1.5e-7, float("-inf"), 2**70, None, True]},
    "plain",
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).replace("\n]", ",\n]\n"),
        "\ufeff".join(json.dumps(row, indent=1) for row in ROWS),
    ],
    ids=["array", "trailing comma", "concatenated files"],
)
def test_the_rows_are_the_same_at_every_size_of_block(monkeypatch, text):
    for size in range(1, 80):
        monkeypatch.setattr(json_values, "_BLOCK", size)
        file = SimpleNamespace(uri="rows.json", head=text[:size], read=io.StringIO(text).read)

        assert [json.loads(row.raw) for row in json_values.rows(file, None)] == ROWS


def test_oddities_in_unused_fields_change_no_token(read, save):
    odd = [{"text": "one two", "junk": "\ud83d"}, {"text": "three", "score": float("nan")}]
    clean = [{"text": row["text"]} for row in odd]
    found, expected = (read(save({"a.json": json.dumps(rows).encode()})) for rows in (odd, clean))

    assert found == expected
    assert len(found) == 2
