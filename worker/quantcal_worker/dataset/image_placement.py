"""Pairs the images of a row's column with their places in its text or its chat."""

from dataclasses import replace
from typing import Any

from quantcal_worker.common.progress import counted
from quantcal_worker.dataset.image_fields import IMAGE, IMAGE_MARKER, is_bare
from quantcal_worker.dataset.row_formats import Chat, Rendered


def has_marker(content: str | Rendered | Chat) -> bool:
    if isinstance(content, Chat):
        return any(has_marker(message["content"]) for message in content.messages)
    return bool(IMAGE_MARKER.search(content if isinstance(content, str) else content.text))


def place_in_chat(chat: Chat, column: list[Any]) -> Chat:
    """Returns the chat with an image for each of its marks, or raises ValueError."""
    if chat.images:
        # A column beside parts that are complete holds the same images again.
        if bare := list(filter(is_bare, chat.images)):
            _check_count(len(bare), column)
        order = [part.get("index") for part in bare]
        is_numbered = all(number in order for number in range(len(bare)))
        rest = iter([column[int(number)] for number in order] if is_numbered else column)
        return replace(chat, images=[next(rest) if is_bare(each) else each for each in chat.images])
    messages = [
        each | {"content": IMAGE_MARKER.sub(IMAGE, each["content"])} for each in chat.messages
    ]
    if places := sum(each["content"].count(IMAGE) for each in messages):
        _check_count(places, column)
    else:
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        first["content"] = IMAGE * len(column) + first["content"]
    return replace(chat, messages=messages, images=column)


def place_in_text(text: str, column: list[Any], *, is_rendered: bool) -> str:
    """Returns the text with a mark for each image. With no markers, the images come first."""
    text = IMAGE_MARKER.sub(IMAGE, text)
    if IMAGE not in text and not is_rendered:
        return IMAGE * len(column) + text
    _check_count(text.count(IMAGE), column)
    return text


def _check_count(places: int, column: list[Any]) -> None:
    if places != len(column):
        raise ValueError(
            f"the row marks {counted(places, 'place')} for an image, and has "
            f"{counted(len(column), 'image')} in `image` or `images`"
        )
