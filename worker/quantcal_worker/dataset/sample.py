"""Defines `Sample`: the token ids that the model runs for one row, and the row's images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quantcal_worker.common.digests import digest_of_bytes

TokenIds = NDArray[np.int32]


@dataclass(frozen=True)
class Image:
    """An image file. Its content stays on a disk or in a bucket until it is needed."""

    digest: str
    """The SHA-256 of the content."""
    read: Callable[[], bytes]


@dataclass(frozen=True)
class ImageSpan:
    """The tokens that the processor writes for an image, with those that frame its tiles."""

    image: Image
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Sample:
    ids: TokenIds
    """The tokens that the model runs, the images' among them."""
    spans: tuple[ImageSpan, ...] = ()
    unexpanded: tuple[int, ...] = ()
    """What vLLM is given beside the images: the same prompt with one placeholder for each."""
    identity: bytes = b""
    """A digest of a row with images, before it was cut. Only planning has it."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def image_tokens(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    @cached_property
    def tagged(self) -> TokenIds:
        """The ids, with a negative number that depends on the image for each of its tokens."""
        tagged = self.ids.copy() if self.spans else self.ids
        for span in self.spans:
            tagged[span.start : span.stop] = -1 - int(span.image.digest[:7], 16)
        return tagged

    @property
    def text_ids(self) -> TokenIds:
        return self.ids[self.tagged >= 0]

    def cut(self, length: int) -> Self:
        """Keeps the first `length` tokens, or all up to the last image's end if they are more."""
        if not self.spans:
            return replace(self, ids=self.ids[:length])
        ids = self.ids[: max(length, self.spans[-1].stop)]
        kept = len(self.unexpanded) - (len(self) - len(ids))
        return replace(self, ids=ids, unexpanded=self.unexpanded[:kept])

    def key(self, length: int) -> bytes:
        """Returns what is equal for two copies of a row that were cut at `length` or later."""
        return self.identity or self.ids[:length].tobytes()


def common_start(first: Sequence[int], second: Sequence[int]) -> int:
    """Counts the tokens that both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def token_digest(samples: Iterable[Sample]) -> str:
    return digest_of_bytes(chunk for sample in samples for chunk in _chunks(sample))


def _chunks(sample: Sample) -> Iterator[bytes]:
    yield sample.ids.tobytes()
    yield np.array(sample.unexpanded, np.int32).tobytes()
    for span in sample.spans:
        yield f"{span.image.digest} {span.start} {span.stop}".encode()
