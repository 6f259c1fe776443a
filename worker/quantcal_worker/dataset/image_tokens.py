"""Turns the rows of a vision-language model into samples, with the tokens of their images."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest
from quantcal_worker.common.progress import counted
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.image_fields import IMAGE, content_or_path
from quantcal_worker.dataset.image_folder import ImageFolder
from quantcal_worker.dataset.image_placement import place_in_chat, place_in_text
from quantcal_worker.dataset.images import Spool, decode
from quantcal_worker.dataset.processor import Processor
from quantcal_worker.dataset.row_formats import Chat, Content, Rendered
from quantcal_worker.dataset.sample import Image, ImageSpan, Sample, common_start
from quantcal_worker.dataset.tokens import Checked, Encoder, Text
from quantcal_worker.model.source import SourceModel

_LONG_BREAK = re.compile(r"(?<!\n)\n{3,}+\Z")
_MOST_CHARACTERS_A_TOKEN = 32
"""Text that lies so far past the cut is not tokenized."""


class ImageEncoder(Encoder):
    """Rows without images are encoded as for any other model."""

    def __init__(self, spec: Spec, source: SourceModel) -> None:
        super().__init__(source, trust_remote_code=spec.model.trust_remote_code)
        self._processor, self._spool = Processor(spec, source), Spool()

    def check_with_images(
        self, content: str | Rendered | Chat, column: list[Any], folder: ImageFolder
    ) -> Checked:
        """Returns the row ready to be encoded, or raises ValueError if it or an image is bad."""
        if isinstance(content, Chat):
            chat = place_in_chat(content, column)
            checked, given = self._check_chat(chat), chat.images
        else:
            checked, given = self.check(self._with_placeholders(content, column)), column
        assert isinstance(checked.content, Text)
        if len(given) > limits.IMAGES:
            raise ValueError(f"the row has more than {limits.IMAGES} images: split it")
        placeholder = self._processor.placeholder
        if (found := checked.content.text.count(placeholder)) != len(given):
            reason = "the model's chat template leaves some out"
            raise ValueError(
                f"the row has {counted(len(given), 'image')}, and its prompt has {found} of "
                f"{placeholder}: {reason if found < len(given) else 'remove it from the text'}"
            )
        images, pixels = list[Image](), 0
        for number, each in enumerate(given, 1):
            file, own_pixels = _read(number, each, folder)
            # An engine decodes all of a row's images at once.
            if (pixels := pixels + own_pixels) > limits.IMAGE_PIXELS:
                raise ValueError(
                    f"the images have more than {limits.IMAGE_PIXELS:,} pixels: scale them down"
                )
            images.append(self._spool.keep(file))
        return replace(checked, images=images)

    def encode_with_images(self, place: str, checked: Checked, max_length: int) -> Sample:
        """Cuts the row before the first image that does not fit. If none fits, the row is bad."""
        row, placeholder = checked.content, self._processor.placeholder
        assert isinstance(row, Text)
        expanded, *after = row.text.split(placeholder)
        unexpanded, spans = expanded, list[ImageSpan]()
        for number, (image, text) in enumerate(zip(checked.images, after, strict=True), 1):
            with _blaming(number):
                tokens = self._processor.expand(decode(image.read()))
                # Gemma 3 frames an image in line breaks, and vLLM miscounts longer runs of them.
                if tokens.startswith("\n"):
                    expanded, unexpanded = (
                        _LONG_BREAK.sub("\n\n", t) for t in (expanded, unexpanded)
                    )
                if tokens.endswith("\n"):
                    text = text.lstrip("\n")
                before, through = (self._ids(row, each) for each in (expanded, expanded + tokens))
                if len(through) > max_length:
                    if spans:
                        break
                    raise ValueError(
                        f"it ends at token {len(through):,}, and rows are cut at {max_length:,}: "
                        "raise `maxLength` if the model allows, or make images smaller with "
                        "engine.args.mm_processor_kwargs"
                    )
            # The image's first token may merge with the last one before it.
            start = max(common_start(before, through), spans[-1].stop if spans else 0)
            spans.append(ImageSpan(image, start, len(through)))
            text = text[: max_length * _MOST_CHARACTERS_A_TOKEN]
            expanded, unexpanded = expanded + tokens + text, unexpanded + placeholder + text
        identity = digest(row.text, [image.digest for image in checked.images]).encode()
        ids = np.array(self._ids(row, expanded), np.int32)
        sample = Sample(ids, tuple(spans), tuple(self._ids(row, unexpanded)), identity)
        sample = sample.cut(max_length)
        # A row may be one image and no text, which must not pass for an empty one.
        self._accept(place, checked, sample.text_ids.tolist() or [0])
        return sample

    def _with_placeholders(self, content: str | Rendered, column: list[Any]) -> Content:
        is_rendered = isinstance(content, Rendered)
        text = content.text if isinstance(content, Rendered) else content
        if self._processor.placeholder not in text:
            is_chat = self._template.as_rendered_chat(text, is_rendered=is_rendered) is not None
            framed = self._template.image_frame or self._processor.placeholder
            text = place_in_text(text, column, is_rendered=is_chat).replace(IMAGE, framed)
        return Rendered(text) if is_rendered else text

    def _ids(self, row: Text, text: str) -> list[int]:
        # No text has more tokens than bytes, so this cuts nothing.
        return self._tokenized(replace(row, text=text), 4 * len(text) + 8)


def _read(number: int, given: object, folder: ImageFolder) -> tuple[bytes, int]:
    """Returns an image's file and its number of pixels, once it is known to decode."""
    with _blaming(number):
        found = content_or_path(given)
        content = folder.read(found) if isinstance(found, str) else found
    with _blaming(number, f" ({found})" if isinstance(found, str) else ""):
        return content, math.prod(decode(content).size)


@contextmanager
def _blaming(number: int, name: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"image {number}{name}: {error}") from error
