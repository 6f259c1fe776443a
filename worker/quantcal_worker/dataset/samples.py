"""Reads a dataset's samples and counts the bad rows that are skipped."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from quantcal_api.spec import Dataset, Spec
from quantcal_worker.common import progress
from quantcal_worker.dataset import limits
from quantcal_worker.dataset.readers import read_rows
from quantcal_worker.dataset.readers.row import Row
from quantcal_worker.dataset.resolve import find_files
from quantcal_worker.dataset.row_encoder import RowEncoder
from quantcal_worker.dataset.sample import Sample, TokenIds
from quantcal_worker.dataset.sampling import in_order
from quantcal_worker.dataset.tokens import Checked
from quantcal_worker.model.source import SourceModel


class UsedRow(NamedTuple):
    sample: Sample
    file: str
    warnings: Sequence[str]


class Samples(NamedTuple):
    rows: list[UsedRow]
    skipped: list[str]
    """The place and the fault of each bad row that was passed over."""

    @property
    def encoded(self) -> list[Sample]:
        return [row.sample for row in self.rows]

    @property
    def ids(self) -> list[TokenIds]:
        return [row.sample.ids for row in self.rows]

    @property
    def files(self) -> Counter[str]:
        """Counts the rows that came from each file."""
        return Counter(row.file for row in self.rows)

    @property
    def notes(self) -> list[str]:
        """Returns the rows' warnings with their counts, for the report."""
        counts = Counter(warning for row in self.rows for warning in row.warnings)
        total = progress.counted(len(self.rows), "sample")
        return [f"{warning} ({count:,} of {total})" for warning, count in counts.items()]


def read_samples(spec: Spec, source: SourceModel, dataset: Dataset, max_length: int) -> Samples:
    samples = samples_after(0, spec, source, dataset, max_length)
    warn_of_skipped(samples.skipped, dataset.uri)
    warn_of_few(len(samples.rows), dataset)
    return samples


def warn_of_skipped(skipped: list[str], where: str) -> None:
    if skipped:
        rows = progress.counted(len(skipped), "bad row")
        progress.warn(f"skipped {rows} of {where}. The first is {skipped[0]}")


def warn_of_few(found: int, dataset: Dataset) -> None:
    if found < dataset.samples:
        progress.warn(
            f"{dataset.samples} samples were asked for, but {dataset.uri} has only {found}"
        )


def samples_after(
    used: int,
    spec: Spec,
    source: SourceModel,
    dataset: Dataset,
    max_length: int,
    image_length: int | None = None,
) -> Samples:
    """Returns the samples that follow the first `used` good rows. There may be none."""
    skipped: list[str] = []
    following = each_sample(used, spec, source, dataset, max_length, skipped, image_length)
    return Samples(list(islice(following, dataset.samples)), skipped)


def each_sample(
    used: int,
    spec: Spec,
    source: SourceModel,
    dataset: Dataset,
    max_length: int,
    skipped: list[str],
    image_length: int | None = None,
) -> Iterator[UsedRow]:
    """Yields all samples after the first `used`, and appends each bad row to `skipped`.

    A row with images is cut at `image_length` instead, if that is given.
    """
    encoder = RowEncoder(spec, source)
    expected = used + dataset.samples
    good, bad = 0, []
    for uri, place, checked in _checked_rows(spec, dataset, encoder, expected):
        if isinstance(checked, Checked) and good >= used:
            length = (image_length or max_length) if checked.images else max_length
            try:
                row = UsedRow(encoder.encode(place, checked, length), uri, checked.warnings)
            except ValueError as error:  # Only the processor knows how many tokens an image takes.
                checked = str(error)
        if isinstance(checked, str):
            bad.append(f"{place}: {checked}")
            if not dataset.skip_bad_rows:
                raise limits.refusal(f"{bad[0]}. To pass over bad rows, set `skipBadRows`")
            if len(bad) > limits.max_skipped_rows(max(expected, good)):
                raise limits.refusal(
                    f"{dataset.uri} gave {len(bad):,} bad rows and {good:,} good ones, which is "
                    f"too many to skip. The first is {bad[0]}"
                )
            if good >= used:
                skipped.append(bad[-1])
            continue
        good += 1
        if good > used:
            yield row
    if not good:
        problem = f"has only bad rows. The first is {bad[0]}" if bad else "has no rows"
        raise limits.refusal(f"{dataset.uri} {problem}")


def _checked_rows(
    spec: Spec, dataset: Dataset, encoder: RowEncoder, wanted: int
) -> Iterator[tuple[str, str, Checked | str]]:
    """Yields each row's file, its place, and either its content or its fault."""
    files = find_files(dataset, spec)
    folders = {file.uri: file.image_folder for file in files}

    def rows() -> Iterator[Row]:
        for file in files:
            yield from read_rows(file, dataset, with_images=encoder.takes_images)

    def check(row: Row) -> tuple[str, str, Checked | str]:
        folder = folders[row.uri]
        assert folder
        try:
            return row.uri, row.place, encoder.check(row.parse(row.raw), dataset.column, folder)
        except ValueError as error:
            return row.uri, row.place, str(error)

    # Spare rows save a second pass over the files.
    return in_order(rows, dataset.seed, wanted * (2 if dataset.skip_bad_rows else 1), check)
