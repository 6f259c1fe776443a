"""Turns a row into token ids. Rows of ids can be read without a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quantcal_api.outcome import Cause
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.limits import refusal
from quantcal_worker.dataset.padding import Padding
from quantcal_worker.dataset.row_formats import Chat, Content, Ids, Rendered
from quantcal_worker.dataset.sample import Image, Sample, TokenIds
from quantcal_worker.dataset.template import Template
from quantcal_worker.model.source import SourceModel

_PROCESSOR_TEMPLATE = "chat_template.json"
_SPARE_TOKENS = 512
"""Cutting a text changes its last few tokens, so the cut lies at least this far past those kept."""
_CHARACTERS_A_TOKEN = 6
"""A high first guess at how much text makes one token."""
_FEWEST_TOKENS = 64
"""The smallest real vocabulary, not counting added tokens. Even a tokenizer of bytes has more."""
_UNPADDED = "padding is dropped from rows that have no `attention_mask`"


@dataclass(frozen=True)
class Text:
    text: str
    templated: bool
    """Whether the text has been through the chat template, and so has its special tokens."""


@dataclass(frozen=True)
class Checked:
    content: TokenIds | Text
    warnings: Sequence[str]
    """Warnings that are shown only if the row is used."""
    images: Sequence[Image] = ()


class Encoder:
    """Checks and tokenizes rows. `check` sees the whole row, whatever `max_length` is."""

    def __init__(self, source: SourceModel, *, trust_remote_code: bool) -> None:
        self._source = source
        self._trust_remote_code = trust_remote_code
        self._warned: set[str] = set()

    def check(self, content: Content) -> Checked:
        """Returns the row ready to be encoded, or raises ValueError if the row is bad."""
        match content:
            case Ids():
                return self._check_ids(content)
            case Chat():
                return self._check_chat(content)
            case Rendered():
                return self._check_text(content.text, is_rendered=True)
        return self._check_text(content, is_rendered=False)

    def encode(self, place: str, checked: Checked, max_length: int) -> Sample:
        if isinstance(checked.content, Text):
            ids = self._tokenized(checked.content, max_length)
        else:
            ids = checked.content[:max_length].tolist()
        self._accept(place, checked, ids)
        return Sample(np.array(ids, dtype=np.int32))

    def _accept(self, place: str, checked: Checked, ids: list[int]) -> None:
        """Shows the warnings of a row that is used, and refuses tokens that the model lacks."""
        for warning in checked.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                progress.warn(f"{warning}. The first such row is {place}")
        if not isinstance(checked.content, Text):
            return
        if problem := self._vocabulary_problem(ids) if ids else "the row gives no tokens":
            raise refusal(f"{place}: the tokenizer does not suit the row or the model: {problem}")

    def _check_chat(self, chat: Chat) -> Checked:
        text, lost = self._template.apply(chat)
        warnings = [f"the model's chat template leaves out {part}" for part in lost]
        return Checked(Text(_checked_text(text), templated=True), warnings)

    def _check_ids(self, row: Ids) -> Checked:
        ids = row.tokens if row.is_masked else self._padding.strip_ids(row.tokens)
        if not ids:
            raise ValueError("the row is only padding" if row.tokens else "the row is empty")
        if problem := self._vocabulary_problem(ids):
            raise ValueError(problem)
        return Checked(np.array(ids, dtype=np.int32), [] if ids == row.tokens else [_UNPADDED])

    def _check_text(self, given: str, *, is_rendered: bool) -> Checked:
        text = _checked_text(self._padding.strip_text(_checked_text(given)))
        chat = self._template.as_rendered_chat(text, is_rendered=is_rendered)
        warnings = [] if text == given else [_UNPADDED]
        return Checked(Text(chat or text, templated=chat is not None), warnings)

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

    def _vocabulary_problem(self, ids: list[int]) -> str | None:
        size = self._source.config.vocabulary or np.iinfo(np.int32).max
        token = next((token for token in ids if not 0 <= token < size), None)
        return (
            None if token is None else f"token {token} is outside the model's vocabulary of {size}"
        )

    @cached_property
    def _padding(self) -> Padding:
        try:
            tokenizer = self._tokenizer
        except StageError as error:
            if error.cause is not Cause.INVALID_MODEL:
                raise
            tokenizer = None  # Rows of token ids need none.
        return Padding.of(self._source.config, tokenizer)

    @cached_property
    def _template(self) -> Template:
        source, tokenizer = self._source, self._tokenizer
        if "vision_config" in source.config.document and _PROCESSOR_TEMPLATE in source.origin.files:
            # vLLM's server prefers a processor's own template, unless the chat has tools.
            own = tokenizer.chat_template
            preferred = source.read_json(_PROCESSOR_TEMPLATE).get("chat_template") or own
            if own and preferred != own:
                for_tools = tokenizer.get_chat_template(tools=[])
                preferred = {"default": preferred, "tool_use": for_tools}
            tokenizer.chat_template = preferred
        return Template(tokenizer)

    @cached_property
    def _tokenizer(self) -> Any:
        if not self._source.has_tokenizer:
            raise StageError(
                Cause.INVALID_MODEL,
                f"{self._source.uri} has no tokenizer, so the rows must hold `input_ids`",
            )
        return load_tokenizer(self._source, trust_remote_code=self._trust_remote_code)


def load_tokenizer(source: SourceModel, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # Slow to import.

    folder = source.fetch(weights=False)
    try:
        # Beside a tekken.json, transformers would take a backend that renders no template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
        added = tokenizer.get_added_vocab()
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        raise StageError(
            Cause.INVALID_MODEL, f"cannot load the tokenizer of {source.uri}: {error}"
        ) from error
    # Without a vocabulary, transformers builds a tokenizer that drops all text in silence.
    if len(tokenizer) - len(added) < _FEWEST_TOKENS:
        raise StageError(
            Cause.INVALID_MODEL,
            f"the tokenizer of {source.uri} has no vocabulary: add the model's "
            "tokenizer.json, or the files that it has in its place",
        )
    return tokenizer


def _checked_text(text: str) -> str:
    if not text or text.isspace():
        raise ValueError("the row is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise ValueError(
            f"the text holds {half}, an unpaired UTF-16 surrogate: remove it"
        ) from None
    return text
