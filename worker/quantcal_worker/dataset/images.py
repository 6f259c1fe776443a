"""Decodes image files, and keeps them out of memory until they are stored."""

import hashlib
import io
import os
import tempfile
import warnings
import weakref
from functools import cached_property, partial
from typing import IO

import PIL.Image
import PIL.ImageOps

from quantcal_worker.dataset import limits
from quantcal_worker.dataset.sample import Image

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads others too, but for one of them it would run Ghostscript."""


def decode(content: bytes) -> PIL.Image.Image:
    """Returns the picture upright and in RGB, as vLLM's server would, or raises ValueError."""
    if len(content) > limits.IMAGE_SIZE:
        raise ValueError(limits.IMAGE_TOO_LARGE)
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
            if picture.width * picture.height > limits.IMAGE_PIXELS:
                raise PIL.Image.DecompressionBombError
            # Pillow would clip wider samples to 8 bits, which leaves nearly all of them white.
            if not picture.mode.startswith(("I", "F")):
                return _on_white(PIL.ImageOps.exif_transpose(picture))
    except PIL.Image.DecompressionBombError:
        raise ValueError(
            f"it has more than {limits.IMAGE_PIXELS:,} pixels: scale it down"
        ) from None
    except PIL.UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer: run git lfs pull") from None
        raise ValueError(f"it is in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ValueError(f"it is damaged or cut short ({error})") from error
    raise ValueError("it has more than 8 bits for each shade of grey: save it in 8 bits")


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    layer, canvas = picture.convert("RGBA"), PIL.Image.new("RGB", picture.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


class Spool:
    """Keeps images in a temporary file that has no name, so nothing outlives the process."""

    def __init__(self) -> None:
        self._kept: dict[str, Image] = {}
        self._size = 0

    def keep(self, content: bytes) -> Image:
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._kept:
            self._file.write(content)
            self._file.flush()
            self._kept[digest] = Image(digest, partial(self._read, self._size, len(content)))
            self._size += len(content)
        return self._kept[digest]

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it is needed as long as any image is
        weakref.finalize(self, file.close)
        return file
