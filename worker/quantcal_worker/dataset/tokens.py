"""Turns a row into token ids. The tokenizer is loaded only if some row needs it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantcal_api.outcome import Cause
from quantcal_worker.dataset.forms import Chat, Content
from quantcal_worker.dataset.limits import refusal
from quantcal_worker.dataset.template import Template
from quantcal_worker.digests import digest_of_bytes
from quantcal_worker.errors import StageError
from quantcal_worker.source.model import SourceModel

TokenIds = NDArray[np.int32]

_SPARE_TOKENS = 512
"""Cutting a text changes its last few tokens, so the cut lies at least this far past those kept."""
_CHARACTERS_A_TOKEN = 6
"""A first guess, on the high side."""
_FEWEST_TOKENS = 64
"""Beside the added ones. Even a tokenizer of bytes has more."""


def token_digest(samples: Iterable[TokenIds]) -> str:
    return digest_of_bytes(sample.tobytes() for sample in samples)


@dataclass(frozen=True)
class Text:
    text: str
    templated: bool
    """If so, it has its special tokens already."""


class Encoder:
    """Whether a row is bad is settled by `check`, and so never depends on where it is cut."""

    def __init__(self, source: SourceModel, *, trust_remote_code: bool) -> None:
        self._source = source
        self._trust_remote_code = trust_remote_code

    def check(self, content: Content) -> TokenIds | Text:
        """Raises ValueError for a bad row."""
        if isinstance(content, list):
            if not content:
                raise ValueError("the row is empty")
            if problem := self._outside(content):
                raise ValueError(problem)
            return np.array(content, dtype=np.int32)
        text = self._template.apply(content) if isinstance(content, Chat) else content
        if not text or text.isspace():
            raise ValueError("the row is empty")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = ascii(text[error.start])
            raise ValueError(f"{half} is half of a character: remove it") from None
        return Text(text, templated=isinstance(content, Chat))

    def encode(self, place: str, checked: TokenIds | Text, max_length: int) -> TokenIds:
        if not isinstance(checked, Text):
            return checked[:max_length].copy()
        ids = self._tokenized(checked, max_length)
        if problem := self._outside(ids) if ids else "it gives no tokens":
            raise refusal(f"{place}: the tokenizer does not suit the row or the model: {problem}")
        return np.array(ids, dtype=np.int32)

    def _tokenized(self, row: Text, max_length: int) -> list[int]:
        enough = max_length + _SPARE_TOKENS
        size = enough * _CHARACTERS_A_TOKEN
        while True:
            ids: list[int] = self._tokenizer.encode(
                row.text[:size], add_special_tokens=not row.templated, verbose=False
            )
            if size >= len(row.text) or len(ids) >= enough:
                break
            size *= 4
        # The text may begin with the BOS that the tokenizer adds.
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return ids[:max_length]

    def _outside(self, ids: list[int]) -> str | None:
        size = self._source.config.vocabulary or np.iinfo(np.int32).max
        token = next((token for token in ids if not 0 <= token < size), None)
        return (
            None if token is None else f"token {token} is outside the model's vocabulary of {size}"
        )

    @cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._source.has_tokenizer:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{self._source.uri} has no tokenizer, so the rows must hold `input_ids`",
            )
        from transformers import AutoTokenizer  # Slow to import.

        folder = self._source.fetch(weights=False)
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=self._trust_remote_code
            )
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise StageError(
                Cause.INVALID_MODEL, f"cannot load the tokenizer of {self._source.uri}: {error}"
            ) from error
        # Without a vocabulary, transformers builds a tokenizer that drops all text in silence.
        if len(tokenizer) - len(tokenizer.get_added_vocab()) < _FEWEST_TOKENS:
            raise StageError(
                Cause.INVALID_MODEL,
                f"the tokenizer of {self._source.uri} has no vocabulary: add the model's "
                "tokenizer.json, or the files that it has in its place",
            )
        return tokenizer
