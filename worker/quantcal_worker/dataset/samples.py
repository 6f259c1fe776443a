"""A dataset's rows as token ids."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from quantcal_api.spec import Dataset, Spec
from quantcal_worker import progress
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.containers import read_rows
from quantcal_worker.dataset.containers.row import Row
from quantcal_worker.dataset.finding import find_files
from quantcal_worker.dataset.forms import content_of
from quantcal_worker.dataset.order import in_order
from quantcal_worker.dataset.tokens import Encoder, Text, TokenIds
from quantcal_worker.source.model import SourceModel


class Samples(NamedTuple):
    ids: list[TokenIds]
    skipped: list[str]
    """The place and the fault of each bad row among them."""
    files: Counter[str]
    """How many came from each."""


def read_samples(spec: Spec, source: SourceModel, dataset: Dataset, max_length: int) -> Samples:
    samples = samples_after(0, spec, source, dataset, max_length)
    warn_of_skipped(samples, dataset.uri)
    if len(samples.ids) < dataset.samples:
        progress.warn(
            f"{dataset.samples} samples were asked for, but {dataset.uri} has only "
            f"{len(samples.ids)}"
        )
    return samples


def warn_of_skipped(samples: Samples, where: str) -> None:
    if count := len(samples.skipped):
        rows = progress.counted(count, "bad row")
        progress.warn(f"skipped {rows} of {where}. The first is {samples.skipped[0]}")


def samples_after(
    used: int, spec: Spec, source: SourceModel, dataset: Dataset, max_length: int
) -> Samples:
    """Those that follow the first `used` good rows, with a seed as without. There may be none."""
    encoder = Encoder(source, trust_remote_code=spec.model.trust_remote_code)
    wanted = used + dataset.samples
    samples, good, bad = Samples([], [], Counter()), 0, []
    for uri, place, checked in _checked_rows(spec, dataset, encoder, wanted):
        if isinstance(checked, str):
            bad.append(f"{place}: {checked}")
            if not dataset.skip_bad_rows:
                raise limits.refusal(f"{bad[0]}. To pass over bad rows, set `skipBadRows`")
            if len(bad) > limits.skippable(wanted):
                raise limits.refusal(
                    f"{dataset.uri} gave {len(bad):,} bad rows and {good:,} good ones, which is "
                    f"too many to skip. The first is {bad[0]}"
                )
            if good >= used:
                samples.skipped.append(bad[-1])
            continue
        good += 1
        if good > used:
            samples.ids.append(encoder.encode(place, checked, max_length))
            samples.files[uri] += 1
        if good == wanted:
            break
    if not good:
        problem = f"has only bad rows. The first is {bad[0]}" if bad else "has no rows"
        raise limits.refusal(f"{dataset.uri} {problem}")
    return samples


def _checked_rows(
    spec: Spec, dataset: Dataset, encoder: Encoder, wanted: int
) -> Iterator[tuple[str, str, TokenIds | Text | str]]:
    """The file and the place of each, and what it holds or else what is wrong with it."""
    files = find_files(dataset, spec.storage)

    def rows() -> Iterator[Row]:
        for file in files:
            yield from read_rows(file, dataset)

    def check(row: Row) -> tuple[str, str, TokenIds | Text | str]:
        try:
            return row.uri, row.place, encoder.check(content_of(row.parse(row.raw), dataset.column))
        except ValueError as error:
            return row.uri, row.place, str(error)

    # Spare rows save a second pass over the files.
    return in_order(rows, dataset.seed, wanted * (2 if dataset.skip_bad_rows else 1), check)
