"""Applies the model's chat template."""

import inspect
import json
import re
from datetime import datetime
from typing import Any

from quantcal_worker import progress
from quantcal_worker.dataset.forms import Chat

# Some chat templates print today's date. A job that is resumed tomorrow needs the same tokens.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_TEMPLATE_DATE = datetime(2025, 1, 1)
_OPEN_TO_ROWS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        reserved = {*arguments, *tokenizer.SPECIAL_TOKENS_ATTRIBUTES, "messages", "chat_template"}
        self._reserved = reserved - _OPEN_TO_ROWS
        added = tokenizer.added_tokens_decoder.values()
        self._markers = [token.content for token in added if token.special]
        self._has_warned = False

    def apply(self, chat: Chat) -> str:
        """Raises ValueError for a bad row."""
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
        try:
            # A model may have a second template, for tools.
            template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            text: str = self._tokenizer.apply_chat_template(
                chat.messages,
                chat_template=_TODAY.sub(_fixed_date, template),
                tokenize=False,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses it: {error}") from error
        self._check_applied_once(chat, text)
        self._warn_of_lost_calls(chat, text)
        return text

    def _check_applied_once(self, chat: Chat, text: str) -> None:
        said = [message["content"] for message in chat.messages]
        for marker in filter(said[0].lstrip().startswith, self._markers):
            if text.count(marker) > sum(each.count(marker) for each in said):
                raise ValueError(
                    f"it begins with {marker}, so it has been through a chat template already: "
                    "give the whole of it as `text`"
                )

    def _warn_of_lost_calls(self, chat: Chat, text: str) -> None:
        calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
        if calls and not (self._has_warned or any(c["function"]["name"] in text for c in calls)):
            progress.warn("the model's chat template leaves out tool calls, which some rows have")
            self._has_warned = True


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(_TEMPLATE_DATE.strftime(call["format"]))
