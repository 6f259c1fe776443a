"""Stores the images of samples beside their token ids. They are as private as the prompts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from pydantic import RootModel

from quantcal_api.base import ApiModel
from quantcal_worker.common.damage import missing_input
from quantcal_worker.dataset.sample import Image, ImageSpan, Sample, TokenIds
from quantcal_worker.storage import Folder
from quantcal_worker.storage.backend import parallel_map

IMAGES: Final = "images"
"""The name of the folder, which lies beside the token ids."""


class _Entry(ApiModel):
    """All that a sample has beside its ids."""

    spans: list[tuple[str, int, int]]
    unexpanded: list[int]


_Index = RootModel[list[_Entry]]


@dataclass(frozen=True)
class ImageStore:
    """Each image is a file named by its digest. An index says where a list of samples has them."""

    folder: Folder

    def write(self, name: str, samples: Sequence[Sample]) -> None:
        """Stores the samples' images, and then their index. For text alone it stores nothing."""
        if not (images := {span.image.digest: span.image for s in samples for span in s.spans}):
            return
        parallel_map(lambda image: self.folder.write(image.digest, image.read()), images.values())
        entries = [
            _Entry(
                spans=[(span.image.digest, span.start, span.stop) for span in sample.spans],
                unexpanded=list(sample.unexpanded),
            )
            for sample in samples
        ]
        self.folder.write(f"{name}.json", _Index(entries).model_dump_json().encode())

    def read(self, name: str, rows: Sequence[TokenIds]) -> list[Sample] | None:
        """Returns the samples that have these ids, or None if their index is missing or damaged."""
        index = self.folder.read_model(f"{name}.json", _Index)
        if not index or len(index.root) != len(rows):
            return None
        return [
            Sample(ids, tuple(self._span(*each) for each in entry.spans), tuple(entry.unexpanded))
            for ids, entry in zip(rows, index.root, strict=True)
        ]

    def has_images_of(self, samples: Sequence[Sample]) -> bool:
        digests = {span.image.digest for sample in samples for span in sample.spans}
        return digests <= self.folder.files().keys()

    def _span(self, digest: str, start: int, stop: int) -> ImageSpan:
        return ImageSpan(Image(digest, partial(self._content, digest)), start, stop)

    def _content(self, digest: str) -> bytes:
        try:
            content = self.folder.read(digest)
        except FileNotFoundError:
            content = b""
        if hashlib.sha256(content).hexdigest() != digest:
            self.folder.delete([digest])
            raise missing_input(f"{self.folder.uri}/{digest}")
        return content
