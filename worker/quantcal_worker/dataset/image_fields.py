"""Finds the images that a row holds or names: in the parts of a message, or in a column."""

import base64
import re
from typing import Any, Final

from quantcal_worker.dataset.cells import parse_cell

IMAGE: Final = "\ufdd0image\ufdd0"
"""Marks an image's place in a text. Unicode reserves the outer characters for such inner use."""
IMAGE_MARKER: Final = re.compile(r"<image>\n*|\n<image>$")
"""LLaVA sets a marker apart with a line break, which is not part of the text."""
COLUMNS: Final = (
    *("images", "image", "imgs", "img", "image_bytes", "image_base64"),
    *("image_paths", "image_path", "image_urls", "image_url"),
)
"""Where a row fills several of these, they hold the same images, and the first is read."""

_PART_TYPES = ("image", "image_url", "input_image")
_KEYS = ("bytes", "base64", "image", "image_url", "url", "path", "source", "data", "file_id")
"""The keys under which an object has its image. The content comes before a path beside it."""
_DATA_URI = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/=\s]+", re.ASCII)
"""JPEG, PNG, GIF and WebP files begin so in Base64."""


def is_image_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type") is None:
        return not part.get("text") and any(map(part.get, _PART_TYPES))
    return part["type"] in _PART_TYPES


def is_bare(part: object) -> bool:
    """Tells whether a part only marks the place of an image that the row has in a column."""
    return isinstance(part, dict) and not any(map(part.get, _KEYS))


def listed(value: object, name: str) -> list[Any]:
    """Returns the images of a field that holds one, or a list of them."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*[]{"']|\{\s*["'])""", value):
        value = parse_cell(value, name)
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def content_or_path(value: object) -> bytes | str:
    """Returns the image's content if the row holds it, and otherwise what the row calls it."""
    match value:
        case bytes():
            return value
        case str() if header := _DATA_URI.match(value):
            return _from_base64(value[header.end() :])
        case str():
            return _from_base64(value) if _BARE_BASE64.fullmatch(value) else value.strip()
        case dict() if key := next(filter(value.get, _KEYS), None):
            if key == "file_id":
                raise ValueError("it is a file of a provider's: give a path or a data URI")
            inner = value[key]
            is_encoded = key in ("bytes", "base64", "data") and isinstance(inner, str)
            if is_encoded and not _DATA_URI.match(inner):
                return _from_base64(inner)
            return content_or_path(inner)
    raise ValueError("it must be a path, a data URI, or an object with `bytes` or `path`")


def _from_base64(text: str) -> bytes:
    try:
        # Encoders break lines, and some leave the padding out.
        return base64.b64decode(text + "==", altchars="-_")
    except ValueError:
        raise ValueError("its Base64 is damaged or cut short") from None
