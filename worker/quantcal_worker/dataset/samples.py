"""A dataset's rows as token ids."""

from itertools import islice

from quantcal_api.spec import Dataset, Spec
from quantcal_worker import progress
from quantcal_worker.dataset.rows import read_rows
from quantcal_worker.dataset.tokens import Encoder, TokenIds
from quantcal_worker.source.model import SourceModel


def read_samples(
    spec: Spec, source: SourceModel, dataset: Dataset, max_length: int
) -> list[TokenIds]:
    samples = samples_after(0, spec, source, dataset, max_length)
    if len(samples) < dataset.samples:
        progress.warn(
            f"{dataset.samples} samples were asked for, but {dataset.uri} has only {len(samples)}"
        )
    return samples


def samples_after(
    used: int, spec: Spec, source: SourceModel, dataset: Dataset, max_length: int
) -> list[TokenIds]:
    """Those that follow the first `used`, with a seed as without. There may be none."""
    encoder = Encoder(source, trust_remote_code=spec.model.trust_remote_code, max_length=max_length)
    rows = read_rows(dataset.changed(samples=used + dataset.samples), spec.storage)
    return [encoder.encode(row) for row in islice(rows, used, None)]
