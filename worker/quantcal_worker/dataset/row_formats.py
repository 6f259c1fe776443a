"""Reads a row's fields as token ids, text or a chat.

A row format is one function here and one entry in `_ROW_FORMATS`.
"""

import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from mimetypes import guess_type
from typing import Any

from quantcal_worker.dataset import image_fields
from quantcal_worker.dataset.cells import parse_cell
from quantcal_worker.dataset.messages import Message, read_messages, read_tools, text_of

Fields = dict[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    variables: dict[str, Any]
    """The chat template's other variables, such as `tools`."""
    images: list[Any] = field(default_factory=list)
    """The images as the row gives them, one for each mark in the messages."""


@dataclass(frozen=True)
class Ids:
    tokens: list[int]
    is_masked: bool
    """Whether an attention mask has removed the padding already."""


@dataclass(frozen=True)
class Rendered:
    """A chat that has been through the chat template."""

    text: str


Content = Ids | str | Rendered | Chat

# A cell of text may hold a list. These match its look, and not its syntax, so that a broken list
# is refused and is not calibrated on as prose.
_SPEAKER, _CONTENT = (rf"""["']({keys})["']\s*:""" for keys in ("role|from", "content|value"))
_LIKE_MESSAGES = re.compile(
    rf"\s*\[\s*\{{(\s*({_SPEAKER}|{_CONTENT})|(?=.*?{_SPEAKER})(?=.*?{_CONTENT}))", re.DOTALL
)
_LIKE_IDS = re.compile(r"\s*\[\s*\d+[\s,][\d\s,]*(\.\.\.[\d\s,]*)?\]\s*")
_LIKE_PARTS = re.compile(r"""\s*\[\s*\{\s*["'](type|text)["']\s*:""")
_ANSWERS = ("response", "completion", "output", "answer")
_NAMES_SHOWN = 12


def _ids(fields: Fields, name: str) -> Content:
    ids = parse_cell(fields[name], name)
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise ValueError(f"`{name}` must be a list of whole numbers")
    if fields.get("attention_mask", "") == "":
        return Ids(ids, is_masked=False)
    mask = parse_cell(fields["attention_mask"], "attention_mask")
    if not (isinstance(mask, list) and len(mask) == len(ids) and all(m in (0, 1) for m in mask)):
        raise ValueError(f"`attention_mask` must hold a 0 or a 1 for each of `{name}`")
    return Ids([token for token, real in zip(ids, mask, strict=True) if real], is_masked=True)


def _text(fields: Fields, name: str) -> str:
    if not isinstance(text := fields[name], str):
        raise ValueError(f"`{name}` must be a string")
    return text


def _rendered(fields: Fields, name: str) -> Content:
    return Rendered(_text(fields, name))


def _conversation(fields: Fields, name: str) -> Content:
    """Reads a list of messages, and the last answer if the row has it in a field of its own."""
    messages = read_messages(fields[name], name)
    answer = next((each for each in _ANSWERS if fields.get(each, "") not in ("", [])), None)
    if answer and messages[-1]["role"] != "assistant":
        with suppress(ValueError):  # An evaluation set keeps its answer key there, in any form.
            messages += _turns(fields, "assistant", answer)
    return _chat(fields, messages)


def _alpaca(fields: Fields, instruction: str, answer: str) -> Content:
    request = _paragraphs(fields, instruction, "input", "context")
    messages = [_message("user", request), _message("assistant", _paragraphs(fields, answer))]
    return _chat(fields, _history(fields) + messages)


def _pair(fields: Fields, request: str, answer: str) -> Content:
    messages = _turns(fields, "user", request, "context") + _turns(fields, "assistant", answer)
    return _chat(fields, _history(fields) + messages)


def _exchanges(fields: Fields, name: str, _images: str) -> Content:
    """Reads requests and answers about the same images, as The Cauldron has them."""
    exchanges, messages = parse_cell(fields[name], name), []
    for exchange in exchanges if isinstance(exchanges, list) else [exchanges]:
        match exchange:
            case {"user": str(request), "assistant": str(answer)}:
                messages += [_message("user", request), _message("assistant", answer)]
            case _:
                raise ValueError(f"`{name}` must be a list of objects with `user` and `assistant`")
    return _chat(fields, messages)


def _turns(fields: Fields, role: str, name: str, *more: str) -> list[Message]:
    if isinstance(fields[name], dict):
        return read_messages([fields[name]], name)
    if _holds_messages(fields[name]):
        return read_messages(fields[name], name)
    return [_message(role, _paragraphs(fields, name, *more))]


_ROW_FORMATS: dict[tuple[str, ...], Callable[..., Content]] = {
    ("input_ids",): _ids,
    ("applied_message",): _rendered,
    ("messages",): _conversation,
    ("conversations",): _conversation,
    ("conversation",): _conversation,
    ("instruction", "output"): _alpaca,
    ("instruction", "response"): _alpaca,
    ("text",): _text,
    ("prompt", "completion"): _pair,
    ("prompt", "response"): _pair,
    ("input", "output"): _pair,
    ("question", "answer"): _pair,
    ("question", "response"): _pair,
    ("texts", "images"): _exchanges,
}
"""Each format's reader, by the fields that mark it. The first format that a row fills is taken."""
_SHARED_FIELDS = (
    *("attention_mask", "system", "system_prompt", "tools", "functions", "reasoning_effort"),
    *("apply_chat_template_kwargs", "chat_template_kwargs"),
)
_FORMAT_FIELDS = {name for names in _ROW_FORMATS for name in names} | {"context", "history"}
_FORMAT_FIELDS -= set(image_fields.COLUMNS)  # They are read only for a model that takes images.


def content_of(row: Fields, column: str | None) -> Content:
    """Returns what the row holds, or raises ValueError if the row is bad."""
    row = {name: None if _is_nan(value) else value for name, value in row.items()}
    fields = {normalize_name(name): value for name, value in row.items() if value is not None}
    # If a row has both `Text` and `text`, the exact spelling wins.
    fields |= {name: row[name] for name in fields if row.get(name) is not None}
    if column:
        if normalize_name(column) not in fields:
            raise _unknown_format_error(row, column)
        beside = {name: fields[name] for name in _SHARED_FIELDS if name in fields}
        value = row.get(column) or fields[normalize_name(column)]
        return _column_content(beside | {normalize_name(column): value}, column)
    present = [names for names in _ROW_FORMATS if all(name in fields for name in names)]
    if not present:
        raise _unknown_format_error(row, column)
    # In a table of mixed formats, each row has empty cells for the other formats.
    for names in present:
        if any(fields[name] not in ("", []) for name in names):
            return _ROW_FORMATS[names](fields, *names)
    return ""


def image_column(row: Fields) -> tuple[str, object] | None:
    """Returns the name and the value of the row's column of images, if that is filled."""
    filled = {
        normalize_name(name): (name, value)
        for name, value in row.items()
        if value and value != "[]" and not _is_nan(value)
    }
    if column := next(filter(filled.get, image_fields.COLUMNS), None):
        return filled[column]
    # This is the Hub's ImageFolder layout. A dataset of code may have such a column too.
    name, value = filled.get("file_name", ("", ""))
    return (name, value) if (guess_type(str(value))[0] or "").startswith("image/") else None


def is_image_column(name: str) -> bool:
    return normalize_name(name) in image_fields.COLUMNS


def normalize_name(name: str) -> str:
    """Turns a heading such as `System Prompt` into the name `system_prompt`."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def is_column_used(name: str, column: str | None) -> bool:
    return normalize_name(name) in _SHARED_FIELDS or normalize_name(name) in (
        {normalize_name(column)} if column else _FORMAT_FIELDS
    )


def has_required_columns(names: Collection[str], column: str | None) -> bool:
    found = set(map(normalize_name, names))
    return normalize_name(column) in found if column else any(map(found.issuperset, _ROW_FORMATS))


def missing_columns_message(names: Collection[str], column: str | None) -> str:
    shown = [name[:40] for name in names]
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN:] = ["..."]
    found = ", ".join(shown) or "no fields"
    if column:
        return f"`column` asks for `{column}`, but the data has {found}"
    return (
        "a row needs `text`, `messages`, `conversations`, `input_ids` or a pair such as `prompt` "
        f"and `completion`, but the data has {found}: set `column` to the one to use"
    )


def _is_nan(value: object) -> bool:
    """Tells whether a value is NaN, which pandas writes for an empty cell."""
    return isinstance(value, float) and math.isnan(value)


def _unknown_format_error(row: Fields, column: str | None) -> ValueError:
    for name, value in row.items():
        if value is None and has_required_columns(
            [*(key for key in row if row[key] is not None), name], column
        ):
            return ValueError(f"`{name}` is null")
        match value:
            case [dict(first), *_] if has_required_columns(first, column):
                return ValueError(f"the rows are inside `{name}`: save that list by itself")
    return ValueError(missing_columns_message(row, column))


def _column_content(fields: Fields, column: str) -> Content:
    name = normalize_name(column)
    value = fields[name]
    if read := _ROW_FORMATS.get((name,)):
        return read(fields, name)
    match value:
        case [int(), *_]:
            return _ids(fields, name)
        case str() if _LIKE_IDS.fullmatch(value):
            return _ids(fields, name)
    return _conversation(fields, name) if _holds_messages(value) else _text(fields, name)


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) or bool(isinstance(value, str) and _LIKE_MESSAGES.match(value))


def _paragraphs(fields: Fields, *names: str) -> str:
    # An answer may be a number.
    return "\n\n".join(
        str(fields[name]) if type(fields[name]) in (int, float) else _text(fields, name)
        for name in names
        if fields.get(name, "") != ""
    )


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _history(fields: Fields) -> list[Message]:
    turns = parse_cell(fields.get("history") or [], "history")
    messages = []
    for turn in turns if isinstance(turns, list) else [turns]:
        match turn:
            case [str(request), str(answer)]:
                messages += [_message("user", request), _message("assistant", answer)]
            case _:
                raise ValueError("`history` must be a list of pairs: a request and its answer")
    return messages


def _chat(fields: Fields, messages: list[Message]) -> Chat:
    if not any(each["content"].strip() or "tool_calls" in each for each in messages):
        raise ValueError("the row is empty")
    system = fields.get("system_prompt") or fields.get("system")
    if isinstance(system, str) and _LIKE_PARTS.match(system):
        system = parse_cell(system, "system")
    if system and messages[0]["role"] != "system":
        messages = [_message("system", text_of(system, "the system prompt")), *messages]

    name = "chat_template_kwargs"  # vLLM's server calls the field this.
    if not fields.get(name):
        name = "apply_chat_template_kwargs"
    given = parse_cell(fields.get(name) or {}, name)
    if not isinstance(given, dict):
        raise ValueError(f"`{name}` must be an object")
    variables = {key: value for key, value in given.items() if value is not None}
    if fields.get("reasoning_effort"):
        variables.setdefault("reasoning_effort", _text(fields, "reasoning_effort"))
    if tools := read_tools(variables.pop("tools", None) or fields.get("tools"), "tools"):
        variables["tools"] = tools
    else:
        with suppress(ValueError):  # A field of this name may hold something else.
            if functions := read_tools(fields.get("functions"), "functions"):
                variables["tools"] = [{"type": "function", "function": f} for f in functions]
    images = [image for message in messages for image in message.pop("images", ())]
    return Chat(messages, variables, images)
