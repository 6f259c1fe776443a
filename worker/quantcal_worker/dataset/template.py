"""Applies the model's chat template."""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from quantcal_worker.dataset.image_fields import IMAGE
from quantcal_worker.dataset.messages import Message
from quantcal_worker.dataset.omissions import left_out
from quantcal_worker.dataset.row_formats import Chat

# Some chat templates print today's date. A job that is resumed tomorrow needs the same tokens.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)
_PROBE = "qcprobe"
_OPEN_TO_ROWS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {*arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "chat_template"}
        self._reserved = reserved - _OPEN_TO_ROWS
        added = tokenizer.added_tokens_decoder.values()
        self._markers = [token.content for token in added if token.special]

    def apply(self, chat: Chat) -> tuple[str, list[str]]:
        """Returns the rendered chat and the parts that it omits, or raises ValueError."""
        if not self._tokenizer.chat_template:
            raise ValueError(
                "a conversation needs a chat template, and the model has none: give `text`, or "
                "set `column` to a field of plain text"
            )
        variables = dict(chat.variables)
        if variables.get("tokenize") is False:
            del variables["tokenize"]
        if taken := sorted(self._reserved & variables.keys()):
            raise ValueError(f"`apply_chat_template_kwargs` may not set `{taken[0]}`: remove it")
        chat = replace(chat, variables=variables)
        text = self._render(chat)
        self._check_applied_once(chat, text)
        return text, left_out(chat, text, self._render)

    def as_rendered_chat(self, text: str, *, is_rendered: bool) -> str | None:
        """Returns a rendered chat with the template's BOS, or None for any other text."""
        bos = self._tokenizer.bos_token or ""
        bare = text.removeprefix(bos)
        openings = [opening.removeprefix(bos) for opening in self._openings]
        if not (openings and is_rendered) and not bare.startswith(
            tuple(filter(str.strip, openings))
        ):
            return None
        return bos + bare if self._openings[0].startswith(bos) else text

    @cached_property
    def image_frame(self) -> str:
        """What the template writes for an image, or nothing if it does not take one."""
        pieces = self._probe(f"{_PROBE}{IMAGE}{_PROBE}", as_parts=True).split(_PROBE)
        return pieces[1] if len(pieces) == 3 else ""

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template prints content only if it is a list of parts, as some VLMs' do."""
        return _PROBE not in self._probe(_PROBE, as_parts=False) and (
            _PROBE in self._probe(_PROBE, as_parts=True)
        )

    def _probe(self, content: str, *, as_parts: bool) -> str:
        message = {"role": "user", "content": content}
        try:
            return self._run([_in_parts(message) if as_parts else message], {})
        except ValueError:
            return ""

    @cached_property
    def _openings(self) -> list[str]:
        """Returns what the template writes before a first message, from the user or the system."""
        user, system = ({"role": role, "content": _PROBE} for role in ("user", "system"))
        openings = []
        for messages in ([user], [system, user]):
            with suppress(ValueError):
                opening, found, _ = self._render(Chat(messages, {})).partition(_PROBE)
                if found:
                    openings.append(opening)
        return openings

    def _render(self, chat: Chat) -> str:
        messages = [
            _in_parts(each)
            if self._needs_parts or (chat.images and IMAGE in each["content"])
            else each
            for each in chat.messages
        ]
        return self._run(messages, chat.variables)

    def _run(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            # A model may have a second template, for tools.
            template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=_TODAY.sub(_fixed_date, template),
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses the chat: {error}") from error
        return text

    def _check_applied_once(self, chat: Chat, text: str) -> None:
        said = [message["content"] for message in chat.messages]
        for marker in filter(said[0].lstrip().startswith, self._markers):
            if text.count(marker) > sum(each.count(marker) for each in said):
                raise ValueError(
                    f"the chat begins with {marker}, so it has been through a chat template "
                    "already: give the whole of it as `text`"
                )


def _in_parts(message: Message) -> Message:
    pieces = filter(None, re.split(f"({IMAGE})", message["content"]))
    parts = [
        {"type": "image"} if each == IMAGE else {"type": "text", "text": each} for each in pieces
    ]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(_TEMPLATE_DATE.strftime(call["format"]))
