"""Fetches a model's weight files in the background, first those that vLLM opens before it loads."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantcal_worker.model.config import ModelConfig
from quantcal_worker.model.tied_head import HEAD
from quantcal_worker.model.weight_files import indexed_tensors
from quantcal_worker.storage.download import downloading, wait_for


@dataclass(frozen=True)
class ArrivingModel:
    folder: Path
    first: list[str]
    """The weight files that vLLM opens before it loads. Our loader waits for each of the others."""

    def wait_until_loadable(self) -> Path:
        for name in self.first:
            wait_for(self.folder, name)
        return self.folder


@contextmanager
def arriving_model(
    folder: Path, weights: Collection[str], fetch: Callable[[str], object]
) -> Iterator[ArrivingModel]:
    """Fetches the weight files into a folder that has all of the model's other files already."""
    first = _opened_first(folder, weights)
    order = sorted(weights, key=lambda name: (name not in first, name))
    with downloading(folder, order, fetch):
        yield ArrivingModel(folder, first)


def _opened_first(folder: Path, weights: Collection[str]) -> list[str]:
    """vLLM reads the headers for a type that the config lacks, and for a tied model's own head."""
    config, indexed = ModelConfig.read(folder), indexed_tensors(folder)
    # Only an index can name the tensors of files that have not arrived.
    if not config.dtype or not indexed or set(indexed.values()) != set(weights):
        return list(weights)
    if config.document.get("tie_word_embeddings") is False:
        return []
    return [file for tensor, file in indexed.items() if tensor.endswith(HEAD)]
