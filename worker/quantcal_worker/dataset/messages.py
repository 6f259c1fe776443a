"""Converts a conversation in any usual spelling into the messages that chat templates take."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.cells import parse_cell
from quantcal_worker.dataset.image_fields import IMAGE, IMAGE_MARKER, is_image_part, listed

Message = dict[str, Any]
"""Its `content` is text, in which `IMAGE` marks the place of each of its `images`."""

_ROLES = {
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"),
    "system": (),
    "tool": ("observation", "function", "function_response", "function-response", "tool_response"),
    "function_call": ("function-call", "tool_call"),
    "developer": (),
    "ipython": (),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in (role, *names)}
_SPEAKER, _CONTENT = ("role", "from"), ("content", "value")
_CASELESS_KEYS = {key: key for key in (*_SPEAKER, *_CONTENT)}
"""The keys of a message whose letter case is ignored. Other keys reach the template unchanged."""
_TOOL_KEYS = ("type", "function", "name", "description", "parameters")
_ARGUMENTS = ("arguments", "parameters", "args")


def read_messages(value: object, name: str) -> list[Message]:
    turns = parse_cell(value, name)
    shape = f"`{name}` must be a list of objects with a `role` and `content`, or `from` and `value`"
    if not (isinstance(turns, list) and turns):
        raise ValueError(shape)
    if len(turns) > limits.MESSAGES:
        raise ValueError(f"`{name}` has more than {limits.MESSAGES:,} messages: split the row")
    if any(map(_has_arrow_nulls, turns)):
        turns = _without_nulls(turns)
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        try:
            messages += map(_message, _split_tool_parts(_object(turn, name)))
        except KeyError as error:
            raise ValueError(f"{shape}, and message {number} has no {error.args[0]}") from None
        except ValueError as error:
            raise ValueError(f"message {number} of `{name}`: {error}") from None
    return messages


def read_tools(value: object, name: str) -> list[dict[str, Any]]:
    """Returns the tools, each with its outer keys in the order that vLLM's server gives them."""
    found = parse_cell(value or [], name) or []
    if _has_stray_null(found):
        found = _without_nulls(found)
    return [_tool(tool, name) for tool in _objects(found, name)]


def _objects(value: object, name: str) -> list[dict[str, Any]]:
    found = parse_cell(value, name)
    return [_object(each, name) for each in (found if isinstance(found, list) else [found])]


def text_of(content: object, name: str = "the content") -> str:
    match content:
        case str():
            return content
        case list():
            # vLLM's server joins the parts in the same way.
            return "\n".join(map(_part, content))
    raise ValueError(f"{name} must be text, or a list of text parts")


def _tool(tool: dict[str, Any], name: str) -> dict[str, Any]:
    tool = {key: tool[key] for key in _TOOL_KEYS if key in tool} | tool
    if "function" in tool:
        tool["function"] = _tool(_object(tool["function"], name), name)
    if isinstance(schema := tool.get("parameters"), str) and schema.startswith("{"):
        tool["parameters"] = parse_cell(schema, "parameters")
    return tool


def _has_arrow_nulls(turn: object) -> bool:
    """Tells whether Arrow has given a message the keys of other rows, with null values.

    In any other row, a null among a call's arguments is the model's own and must stay.
    """
    match turn:
        case {"tool_calls": None} | {"function_call": None}:
            return True
        case {"content": list(parts)}:
            return any(isinstance(part, dict) and None in part.values() for part in parts)
    return False


def _has_stray_null(value: object) -> bool:
    """Tells whether a JSON Schema has a null other than as `default` or `const`."""
    match value:
        case dict():
            fields = (item for key, item in value.items() if key not in ("default", "const"))
            return any(item is None or _has_stray_null(item) for item in fields)
        case list():
            return any(map(_has_stray_null, value))
    return False


def _without_nulls(value: Any) -> Any:
    match value:
        case dict():
            return {key: _without_nulls(item) for key, item in value.items() if item is not None}
        case list():
            return list(map(_without_nulls, value))
    return value


def _object(value: object, name: str) -> dict[str, Any]:
    found = parse_cell(value, name) if isinstance(value, str) and value[:1] == "{" else value
    if not isinstance(found, dict):
        raise ValueError(f"`{name}` must hold objects")
    return {key: item for key, item in found.items() if item is not None}


def _split_tool_parts(turn: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Turns the content parts of type `tool_use` and `tool_result` into calls and messages."""
    parts = turn.get("content")
    rest, calls = [], []
    for part in parts if isinstance(parts, list) else ():
        match part:
            case {"type": "tool_use"}:
                calls.append(part | {"arguments": part.get("input")})
            case {"type": "tool_result"}:
                result = {"role": "tool", "content": part.get("content") or ""}
                yield result | {"tool_call_id": part.get("tool_use_id")}
            case _:
                rest.append(part)
    if calls:
        yield turn | {"content": rest, "tool_calls": calls}
    elif rest:
        yield turn | {"content": rest}
    elif not (isinstance(parts, list) and parts):
        yield turn


def _message(turn: dict[str, Any]) -> Message:
    turn = {_CASELESS_KEYS.get(str(key).lower(), key): value for key, value in turn.items()}
    speaker = next((turn[key] for key in _SPEAKER if key in turn), None)
    content = next((turn[key] for key in _CONTENT if key in turn), None)
    if speaker is None:
        raise KeyError("role")
    # Many templates leave out a message whose role they do not know, and say nothing.
    if not (role := _ROLE_OF.get(str(speaker).strip().lower())):
        raise ValueError(f"the role {str(speaker)[:40]!r} is not user, assistant, system or tool")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if role == "function_call":
        role, calls, content = "assistant", content, None
    if content is None and not calls:
        raise KeyError("content")

    message: Message = {"role": role} | _content("" if content is None else content, turn)
    if calls:
        message["tool_calls"] = [_call(call) for call in _objects(calls, "tool_calls")]
    # vLLM's server takes either name, and gives the template both.
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):
        turn |= {"reasoning": reasoning, "reasoning_content": reasoning}
    read = (*_SPEAKER, *_CONTENT, "tool_calls", "function_call", "images", "image")
    return message | {key: value for key, value in turn.items() if key not in read}


def _content(content: object, turn: dict[str, Any]) -> Message:
    parts = content if isinstance(content, list) else []
    if images := list(filter(is_image_part, parts)):
        runs = ((is_image, list(run)) for is_image, run in groupby(parts, is_image_part))
        text = "".join(IMAGE * len(run) if is_image else text_of(run) for is_image, run in runs)
        return {"content": text, "images": images}
    # Ollama keeps them beside the text.
    if images := listed(turn.get("images") or turn.get("image"), "images"):
        text = IMAGE_MARKER.sub(IMAGE, text_of(content))
        unplaced = len(images) - text.count(IMAGE)
        if unplaced < 0:
            raise ValueError("a message has more <image> markers than images")
        return {"content": IMAGE * unplaced + text, "images": images}
    return {"content": text_of(content)}


def _part(part: object) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(
                f"only text and images can be calibrated on, and a part is {kind[:40]!r}"
            )
    raise ValueError("a part of the content has no `text`")


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _object(call.get("function", call), "tool_calls")
    if not isinstance(function.get("name"), str):
        raise ValueError("a tool call has no `name`")
    # Templates print the arguments as JSON, so a string would come out quoted twice.
    arguments = parse_cell(next(filter(None, map(function.get, _ARGUMENTS)), {}), "arguments")
    identity = {"id": call["id"]} if "id" in call else {}
    function = {"name": function["name"], "arguments": arguments}
    return identity | {"type": "function", "function": function}
