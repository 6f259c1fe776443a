"""Finds the parts of a chat that the chat template leaves out.

Templates trim, escape and rewrite what they print, so the chat's own words cannot be looked for.
It is rendered once more with a mark in each part, and a part whose mark is missing was left out.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from quantcal_worker.dataset.image_fields import IMAGE
from quantcal_worker.dataset.messages import Message
from quantcal_worker.dataset.row_formats import Chat

_MARK = re.compile(r"qcmark(\d+)x")
_END_OF_REASONING = re.compile(r"(?<=\S)(?<!<think>)\s*+</think>")
_REASONING = "the last answer's reasoning"
_LISTS = {"tools": "the definitions of tools", "documents": "documents"}


def left_out(chat: Chat, text: str, render: Callable[[Chat], str]) -> list[str]:
    """Names each kind of part that `text`, the rendered chat, lacks."""
    marks = _Marks()
    last = len(chat.messages) - 1
    marked = [marks.add_to(each, is_last=n == last) for n, each in enumerate(chat.messages)]
    try:
        printed = set(map(int, _MARK.findall(render(replace(chat, messages=marked)))))
        lost = [part for number, part in enumerate(marks.parts) if number not in printed]
    except ValueError:  # The template parses or checks something that a mark has changed.
        absent = (
            each
            for each in chat.messages
            if any(part.strip() not in text for part in each["content"].split(IMAGE))
        )
        lost = [f"the text of {each['role']} messages" for each in absent]
    for name, part in _LISTS.items():
        if chat.variables.get(name) and not _changes(name, chat, text, render):
            lost.append(part)
    return list(dict.fromkeys(lost))


def _changes(variable: str, chat: Chat, text: str, render: Callable[[Chat], str]) -> bool:
    others = {name: value for name, value in chat.variables.items() if name != variable}
    try:
        return render(replace(chat, variables=others)) != text
    except ValueError:
        return True


class _Marks:
    def __init__(self) -> None:
        self.parts: list[str] = []
        """The name of the part that holds each mark, by the number of the mark."""

    def add_to(self, message: Message, *, is_last: bool) -> Message:
        """Returns a marked copy. Earlier answers' reasoning gets no mark, as templates drop it."""
        role, content, marked = message["role"], message["content"], dict(message)
        calls = message.get("tool_calls", [])
        if role == "assistant" and is_last:
            if end := _END_OF_REASONING.search(content):
                mark = self._new(_REASONING)
                content = content[: end.start()] + mark + content[end.start() :]
            if reasoning := message.get("reasoning") or message.get("thinking"):
                reasoning = f"{reasoning}{self._new(_REASONING)}"
                names = message.keys() & {"reasoning", "reasoning_content", "thinking"}
                marked |= dict.fromkeys(names, reasoning)
        if content.strip():
            part = "the text beside tool calls" if calls else f"the text of {role} messages"
            # An answer may begin with reasoning, under tags that differ from model to model.
            start = "" if role == "assistant" else self._new(part)
            marked["content"] = start + content + self._new(part)
        if calls:
            marked["tool_calls"] = [call | {"function": self._renamed(call)} for call in calls]
        return marked

    def _renamed(self, call: Message) -> Message:
        return {**call["function"], "name": call["function"]["name"] + self._new("tool calls")}

    def _new(self, part: str) -> str:
        self.parts.append(part)
        return f"qcmark{len(self.parts) - 1}x"
