"""Turns a row into token ids. The tokenizer is loaded only if some row needs it."""

import hashlib
import json
import re
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantcal_api.outcome import Cause
from quantcal_worker.dataset.rows import Row
from quantcal_worker.errors import StageError
from quantcal_worker.source.model import SourceModel

TokenIds = NDArray[np.int32]

# Some chat templates print today's date. A job that is resumed tomorrow needs the same tokens.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)


def token_digest(samples: Iterable[TokenIds]) -> str:
    total = hashlib.sha256()
    for sample in samples:
        total.update(sample.tobytes())
    return total.hexdigest()


class Encoder:
    def __init__(self, source: SourceModel, *, trust_remote_code: bool, max_length: int) -> None:
        self._source = source
        self._trust_remote_code = trust_remote_code
        self._max_length = max_length

    def encode(self, row: Row) -> TokenIds:
        try:
            ids = self._ids(row.fields)[: self._max_length]
            self._check(ids)
        except ValueError as error:
            raise StageError(Cause.INVALID_DATASET, f"{row.place}: {error}") from error
        return np.array(ids, dtype=np.int32)

    def _ids(self, fields: dict[str, Any]) -> list[int]:
        match fields:
            case {"input_ids": list(ids)} if all(type(token) is int for token in ids):
                return _without_padding(ids, fields.get("attention_mask"))
            case {"input_ids": _}:
                raise ValueError("`input_ids` must be a list of whole numbers")
            case {"messages": messages}:
                return self._chat_ids(messages)
            case {"text": str(text)}:
                text.encode()  # Half of a surrogate pair is valid JSON, but not text.
                return self._tokenizer.encode(text, verbose=False) if text else []
            case {"text": _}:
                raise ValueError("`text` must be a string")
        found = ", ".join(fields) or "no fields"
        raise ValueError(f"a row needs `text`, `messages` or `input_ids`, and this has {found}")

    def _chat_ids(self, messages: object) -> list[int]:
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise ValueError(
                "`messages` must be a list of objects with a text `role` and `content`"
            )
        if not self._tokenizer.chat_template:
            raise ValueError("`messages` needs a chat template, and the model has none")
        template = _TODAY.sub(_fixed_date, self._tokenizer.get_chat_template())
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses it: {error}") from error
        text.encode()
        # The template has written the special tokens already.
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _check(self, ids: list[int]) -> None:
        if not ids:
            raise ValueError("the row is empty")
        size = self._source.config.vocabulary or np.iinfo(np.int32).max
        if (outside := next((token for token in ids if not 0 <= token < size), None)) is not None:
            raise ValueError(f"token {outside} is outside the model's vocabulary of {size}")

    @cached_property
    def _tokenizer(self) -> Any:
        # Without its files, transformers builds an empty tokenizer and says nothing.
        if not self._source.has_tokenizer:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{self._source.uri} has no tokenizer, so the rows must hold `input_ids`",
            )
        from transformers import AutoTokenizer  # Slow to import.

        folder = self._source.fetch(weights=False)
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trust_remote_code)
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise StageError(
                Cause.INVALID_MODEL, f"cannot load the tokenizer of {self._source.uri}: {error}"
            ) from error


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(_TEMPLATE_DATE.strftime(call["format"]))


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )


def _without_padding(ids: list[int], mask: object) -> list[int]:
    if mask is None:
        return ids
    if not (isinstance(mask, list) and len(mask) == len(ids) and all(m in (0, 1) for m in mask)):
        raise ValueError("`attention_mask` must hold a 0 or a 1 for each of `input_ids`")
    return [token for token, real in zip(ids, mask, strict=True) if real]
