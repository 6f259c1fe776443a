"""Chooses the rows that a job calibrates on, and the rows that the gate judges its checkpoint on.

No row serves both. Without `verification.dataset.uri` the gate takes the rows that calibration
leaves, then the built-in text, and only then rows from calibration, since that changes the
statistics.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from quantcal_api.outcome import Cause
from quantcal_api.spec import Dataset, Spec
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.limits import refusal
from quantcal_worker.dataset.sample import Sample
from quantcal_worker.dataset.samples import (
    Samples,
    each_sample,
    read_samples,
    samples_after,
    warn_of_few,
    warn_of_skipped,
)
from quantcal_worker.model.source import SourceModel
from quantcal_worker.plan.types import RowDigests, RowOrigin, row_digest
from quantcal_worker.planning.defaults import DEFAULT_MAX_LENGTH, resolve_max_length
from quantcal_worker.planning.shared_prefixes import SharedStarts

_MIN_TOKENS = 1024
"""The fewest predicted tokens that the gate judges on, unless the job names its rows."""
_BUILT_IN = Path(__file__).with_name("texts.jsonl")
"""The text is model-written, and its kinds alternate so that any beginning of it is varied."""
_MOST_BUILT_IN = 4096
"""No text is added after so many tokens, which keeps a job quick under a tokenizer of bytes."""
_DEFAULT_LENGTH = 2048
_MIN_ROW_TOKENS = 3
"""A row needs three tokens, because an MTP layer predicts the token after the next."""
_DIGEST_TOKENS = 2048
"""A row's digest covers this many tokens, so that it is known though it is cut differently."""
_MOST_PASSED_OVER = 10_000
"""The search for the gate's rows ends after about so many repeated or short ones."""


@dataclass(frozen=True)
class HeldOutRows:
    origin: RowOrigin
    samples: list[Sample]
    shared_starts: list[int]
    notes: list[str]


@dataclass(frozen=True)
class Rows:
    calibration: Samples | None
    """Calibration's samples, or None if the job calibrates nothing."""
    held_out: HeldOutRows | None
    """The gate's rows, or None if the job verifies nothing."""
    digests: RowDigests | None = None
    """The digests of calibration's rows. With calibration.from, they are the earlier job's."""


def choose_rows(
    spec: Spec, source: SourceModel, earlier: int = 0, recorded: RowDigests | None = None
) -> Rows:
    """Chooses calibration's rows and the gate's.

    With calibration.from, `earlier` is the number of rows that the first job used, and `recorded`
    holds their digests.
    """
    samples, length = None, 0
    if spec.dataset and spec.calibrates:
        length = resolve_max_length(source.config, spec.dataset.max_length)
        samples = read_samples(spec, source, spec.dataset, length)
    held_out = None
    if spec.verifies:
        chooser = _HeldOutChooser(spec, source, recorded)
        if samples:
            chooser.exclude(samples.encoded)
        elif not recorded:
            chooser.exclude_earlier(earlier)
        if spec.verification.dataset.uri:
            held_out = chooser.from_own_dataset()
        else:
            samples, held_out = chooser.from_spare_rows(samples)
    digests = RowDigests.of(samples.encoded, min(length, _DIGEST_TOKENS)) if samples else recorded
    return Rows(samples, held_out, digests)


def fitting_samples(spec: Spec, source: SourceModel, rows: Rows) -> Sequence[Sample]:
    """Returns the rows for refinement and the search, none of which is the gate's.

    They are calibration's, or others if that was reused and the dataset lacks its rows.
    """
    if rows.calibration or not spec.dataset:
        return rows.calibration.encoded if rows.calibration else []
    length = resolve_max_length(source.config, spec.dataset.max_length)
    samples = read_samples(spec, source, spec.dataset, length).encoded
    if recorded := rows.digests:
        known = set(recorded.digests)
        samples = [row for row in samples if row_digest(row, recorded.length) in known] or samples
    held_out = rows.held_out.samples if rows.held_out else []
    compared = min(length, max(map(len, held_out), default=length))
    judged = {row.key(compared) for row in held_out}
    return [row for row in samples if row.key(compared) not in judged]


class _HeldOutChooser:
    """Finds the gate's rows, once it has been told which rows calibration uses."""

    def __init__(self, spec: Spec, source: SourceModel, recorded: RowDigests | None) -> None:
        self._spec, self._source, self._asked = spec, source, spec.verification.dataset
        self._length = resolve_max_length(
            source.config, self._asked.max_length, "verification.dataset.maxLength", _DEFAULT_LENGTH
        )
        cut = (spec.dataset and spec.dataset.max_length) or DEFAULT_MAX_LENGTH
        self._compared = min(self._length, cut)
        self._image_length = self._asked.max_length or max(
            self._length, min(cut, source.config.max_length or cut)
        )
        """Where a row with images is cut. One picture may take all of the default length."""
        self._calibrated: set[bytes] = set()
        self._starts = SharedStarts()
        self._used = 0
        """The number of the dataset's first rows that calibration uses."""
        self._recorded_length = recorded.length if recorded else 0
        self._recorded = set(recorded.digests if recorded else ())
        self._read_length = max(self._length, self._recorded_length)
        self._most_passed_over = _MOST_PASSED_OVER + len(self._recorded)
        self._notes: list[str] = []

    def exclude(self, calibrated: Sequence[Sample]) -> None:
        self._calibrated = set(map(self._key, calibrated))
        self._starts = SharedStarts(
            row.tagged[: self._compared + row.image_tokens] for row in calibrated
        )
        self._used = len(calibrated)

    def exclude_earlier(self, count: int) -> None:
        """Excludes the first rows of `dataset`, for statistics that do not record their rows."""
        if not (dataset := self._spec.dataset):
            return
        first = dataset.replace(
            samples=count or dataset.samples,
            skip_bad_rows=dataset.skip_bad_rows or self._asked.skip_bad_rows,
        )
        whole = resolve_max_length(self._source.config, dataset.max_length)
        self.exclude(
            samples_after(0, self._spec, self._source, first, self._compared, whole).encoded
        )
        self._notes.append(
            f"calibration.from is taken to have used only the first {self._used} samples"
        )

    def from_own_dataset(self) -> HeldOutRows:
        """Reads verification.dataset, and passes over the rows that calibration uses too."""
        dataset = Dataset(**dict(self._asked))
        skipped: list[str] = []
        found = self._each_sample(0, dataset, skipped)
        rows: list[Sample] = []
        shared = 0
        for row in islice(found, dataset.samples + self._used + self._most_passed_over):
            if self._is_calibrated(row):
                shared += 1
                continue
            rows.append(self._cut(row))
            if len(rows) == dataset.samples:
                break
        warn_of_skipped(skipped, dataset.uri)
        warn_of_few(len(rows) + shared, dataset)
        rows = list(filter(_is_long_enough, rows))
        if (shared or rows) and not self._judged(rows):
            raise refusal(
                f"{dataset.uri} has no row to verify on that calibration does not use too: set "
                "verification.dataset.uri to other rows, lower dataset.samples, or raise "
                "maxLength if rows differ only after it"
            )
        if not rows:
            raise refusal(f"{dataset.uri} has no row of {_MIN_ROW_TOKENS} tokens or more")
        if shared:
            self._notes.append(
                f"verification leaves out {progress.counted(shared, 'row')} of {dataset.uri} "
                "that calibration uses too"
            )
        return self._chosen("own", rows)

    def from_spare_rows(self, samples: Samples | None) -> tuple[Samples | None, HeldOutRows]:
        """Finds rows for a job that names none, and returns the samples that calibration keeps."""
        unused = self._unused(self._spec.dataset) if self._spec.dataset else []
        if self._judged(unused) >= _MIN_TOKENS:
            if len(unused) < self._asked.samples:
                self._notes.append(
                    f"calibration leaves only {len(unused)} of the {self._asked.samples} rows "
                    "to verify on"
                )
            return samples, self._chosen("unused", unused)

        shortfall = (
            f"verification needs {_MIN_TOKENS:,} tokens that calibration does not use, and the "
            f"job has {self._judged(unused):,}"
        )
        if not self._spec.dataset:
            shortfall = "verification has no rows of yours"
        built_in, why_not = self._built_in()
        if self._judged(unused + built_in) >= _MIN_TOKENS:
            self._notes.append(
                f"{shortfall}, so it adds built-in, model-written text: set "
                "verification.dataset.uri to measure the checkpoint on your own rows alone"
            )
            origin: RowOrigin = "unused+built-in" if unused else "built-in"
            return samples, self._chosen(origin, unused + built_in)

        if samples and (split := self._hold_back(samples, unused)):
            kept, rows = split
            self._notes.append(
                f"{shortfall}, so only the first {len(kept.rows)} of the {len(samples.rows)} "
                "samples are calibrated on: add rows, or set verification.dataset.uri"
            )
            return kept, self._chosen("held-back", rows)
        too_few = ", and calibration has too few to spare" if samples else ""
        or_add = "add rows to the dataset, or " if self._spec.dataset else ""
        raise refusal(
            f"{shortfall}. The built-in text cannot be used ({why_not}){too_few}: {or_add}set "
            "verification.dataset.uri"
        )

    def _unused(self, dataset: Dataset) -> list[Sample]:
        """Returns distinct rows that calibration leaves, more than `samples` if they are short."""
        asked = self._asked
        more = dataset.replace(
            samples=asked.samples, skip_bad_rows=dataset.skip_bad_rows or asked.skip_bad_rows
        )
        skipped: list[str] = []
        found = self._each_sample(self._used, more, skipped)
        rows: dict[bytes, Sample] = {}
        try:
            for row in islice(found, asked.samples + self._most_passed_over):
                if _is_long_enough(row) and not self._is_calibrated(row):
                    rows[row.key(self._length)] = self._cut(row)
                    if len(rows) >= asked.samples and self._judged([*rows.values()]) >= _MIN_TOKENS:
                        break
        except StageError as error:
            if error.cause is not Cause.INVALID_DATASET:
                raise
            raise refusal(
                f"{error}. Only verification reads this, to find rows that calibration does not "
                "use: verification.dataset.uri gives it others"
            ) from error
        warn_of_skipped(skipped, "verification's rows in " + dataset.uri)
        return list(rows.values())

    def _built_in(self) -> tuple[list[Sample], str]:
        """Returns the built-in text in rows, and the reason to give if they are too few."""
        if not self._source.has_tokenizer:
            return [], "the model has no tokenizer"
        # Its chats are bad rows to a model with no chat template.
        dataset = Dataset(uri=str(_BUILT_IN), skip_bad_rows=True)
        try:
            texts = samples_after(0, self._spec, self._source, dataset, _DIGEST_TOKENS).encoded
        except StageError as error:
            if error.cause not in (Cause.INVALID_MODEL, Cause.INVALID_DATASET):
                raise
            return [], str(error)  # Rows of token ids need no tokenizer that works.
        rows: list[Sample] = []
        for text in texts:
            if self._judged(rows) < _MOST_BUILT_IN and not self._is_calibrated(text):
                starts = range(0, len(text), self._length)
                parts = (Sample(text.ids[at : at + self._length]) for at in starts)
                rows += filter(_is_long_enough, parts)
        return rows, "calibration uses it too"

    def _hold_back(
        self, samples: Samples, unused: list[Sample]
    ) -> tuple[Samples, list[Sample]] | None:
        """Takes calibration's last rows, as long as it keeps a third of its tokens.

        What it keeps is the start of the dataset, as a later job with calibration.from expects.
        """
        every = samples.encoded
        first_place: dict[bytes, int] = {}
        for place, row in enumerate(every):
            first_place.setdefault(self._key(row), place)
        total = kept = sum(map(len, every))
        rows = list(unused)
        for place in reversed(range(len(every))):
            row = every[place]
            kept -= len(row)
            if 3 * kept < total:
                break
            if _is_long_enough(row) and first_place[self._key(row)] == place:
                rows.insert(0, self._cut(row))
                if self._judged(rows) >= _MIN_TOKENS:
                    return samples._replace(rows=samples.rows[:place]), rows
        return None

    def _chosen(self, origin: RowOrigin, rows: list[Sample]) -> HeldOutRows:
        return HeldOutRows(origin, rows, self._starts.of([row.tagged for row in rows]), self._notes)

    def _each_sample(self, used: int, dataset: Dataset, skipped: list[str]) -> Iterator[Sample]:
        found = each_sample(
            used, self._spec, self._source, dataset, self._read_length, skipped, self._image_length
        )
        return (row.sample for row in found)

    def _cut(self, row: Sample) -> Sample:
        return row.cut(min(self._length + row.image_tokens, self._image_length))

    def _judged(self, rows: Sequence[Sample]) -> int:
        return self._starts.judged([row.tagged for row in rows])

    def _is_calibrated(self, row: Sample) -> bool:
        is_recorded = row_digest(row, self._recorded_length) in self._recorded
        return is_recorded or self._key(row) in self._calibrated

    def _key(self, row: Sample) -> bytes:
        return row.key(self._compared)


def _is_long_enough(row: Sample) -> bool:
    return len(row) - row.image_tokens >= _MIN_ROW_TOKENS
