"""Chooses rows from a JSON Lines file. `tokens` turns them into token ids."""

import codecs
import heapq
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from quantcal_api.outcome import Cause
from quantcal_api.spec import Dataset, Storage
from quantcal_worker.errors import StageError
from quantcal_worker.storage import Folder


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the line, for messages."""
    fields: dict[str, Any]


def read_rows(dataset: Dataset, storage: Storage) -> Iterator[Row]:
    parent, _, name = dataset.uri.rpartition("/")
    lines = _lines(Folder.open(parent, storage).stream(name))
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    try:
        if dataset.seed is None:
            chosen = list(islice(numbered, dataset.samples))
        else:
            # random() is the one method whose sequence Python promises to keep.
            draw = random.Random(dataset.seed).random
            chosen = heapq.nsmallest(dataset.samples, numbered, key=lambda _: draw())
    except FileNotFoundError as error:
        raise StageError(Cause.INVALID_DATASET, f"no dataset file at {dataset.uri}") from error
    if not chosen:
        raise StageError(Cause.INVALID_DATASET, f"{dataset.uri} has no rows")
    return (_parse(f"{dataset.uri}, line {number}", line) for number, line in chosen)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    yield rest


def _parse(place: str, line: bytes) -> Row:
    try:
        fields = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise StageError(Cause.INVALID_DATASET, f"{place}: not UTF-8 text") from error
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}: column {error.colno})"
        raise StageError(Cause.INVALID_DATASET, f"{place}: {problem}") from error
    if not isinstance(fields, dict):
        raise StageError(Cause.INVALID_DATASET, f"{place}: a row must be a JSON object")
    return Row(place, fields)
