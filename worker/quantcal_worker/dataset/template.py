"""Applies the model's chat template."""

import inspect
import json
import re
from datetime import datetime
from typing import Any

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
        return text


def _fixed_date(call: re.Match[str]) -> str:
    return json.dumps(_TEMPLATE_DATE.strftime(call["format"]))
