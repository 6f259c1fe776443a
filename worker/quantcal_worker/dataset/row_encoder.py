"""Encodes each row with its images or without, and warns of those that it leaves out."""

from dataclasses import replace

from quantcal_api.spec import Spec
from quantcal_worker.dataset.image_fields import listed
from quantcal_worker.dataset.image_folder import ImageFolder
from quantcal_worker.dataset.image_placement import has_marker
from quantcal_worker.dataset.image_tokens import ImageEncoder
from quantcal_worker.dataset.processor import why_no_images
from quantcal_worker.dataset.row_formats import Chat, Fields, Ids, content_of, image_column
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.dataset.tokens import Checked
from quantcal_worker.model.source import SourceModel

_NO_IMAGE = "<image> is taken as text in a row that has no `image` or `images`"


class RowEncoder:
    def __init__(self, spec: Spec, source: SourceModel) -> None:
        self._why_no_images = why_no_images(spec, source)
        self._encoder = ImageEncoder(spec, source)
        self.takes_images = self._why_no_images is None

    def check(self, row: Fields, column: str | None, folder: ImageFolder) -> Checked:
        """Returns the row ready to be encoded, or raises ValueError if the row is bad."""
        content = content_of(row, column)
        name, value = image_column(row) or ("", None)
        has_parts = isinstance(content, Chat) and bool(content.images)
        if self.takes_images and not isinstance(content, Ids):
            if (images := listed(value, name)) or has_parts:
                return self._encoder.check_with_images(content, images, folder)
            checked = self._encoder.check(content)
            return _warning(checked, _NO_IMAGE) if has_marker(content) else checked
        if has_parts:
            raise ValueError(f"a message holds an image, but {self._why_no_images}")
        checked = self._encoder.check(content)
        if not value:
            return checked
        reason = self._why_no_images or "a row of token ids has no place for images"
        return _warning(checked, f"{reason}, so `{name}` is left out")

    def encode(self, place: str, checked: Checked, max_length: int) -> Sample:
        """Raises ValueError if the row's first image does not fit."""
        if checked.images:
            return self._encoder.encode_with_images(place, checked, max_length)
        return self._encoder.encode(place, checked, max_length)


def _warning(checked: Checked, warning: str) -> Checked:
    return replace(checked, warnings=[*checked.warnings, warning])
