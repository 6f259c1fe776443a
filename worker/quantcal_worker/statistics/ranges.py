"""Reads the JSON artifacts from a folder that quantcal or AngelSlim wrote."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, StrictFloat, TypeAdapter, ValidationError, model_validator

from quantcal_api.outcome import Cause
from quantcal_api.validation_errors import explain
from quantcal_worker.common.digests import digest, digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.names import module_key
from quantcal_worker.plan.types import CollectedStats, lock_file
from quantcal_worker.statistics import file_names
from quantcal_worker.statistics.angelslim import fill_gaps, is_placeholder
from quantcal_worker.statistics.manifest import Manifest
from quantcal_worker.statistics.observation import AmaxBySite
from quantcal_worker.storage import Folder

Value = TypeVar("Value")

_TUNED = (file_names.TUNED_SCALES, file_names.TUNED_SCALES_PER_HEAD)
_EMPTY_RANGE = (math.inf, -math.inf)
_DRAFTS = (file_names.DRAFT_ACTIVATIONS, file_names.DRAFT_EXPERTS)


class _Range(BaseModel):
    min: list[StrictFloat]
    max: list[StrictFloat]
    per_head: bool

    @model_validator(mode="before")
    @classmethod
    def _as_lists(cls, entry: Any) -> dict[str, Any]:
        match entry:
            case {"min": list(lows), "max": list(highs)} if 0 < len(lows) == len(highs):
                return {"min": lows, "max": highs, "per_head": True}
            case {"min": int() | float() as low, "max": int() | float() as high}:
                return {"min": [low], "max": [high], "per_head": False}
        raise ValueError("needs `min` and `max`: two numbers, or two lists of one length")

    def amax(self) -> float | list[float] | None:
        """Returns None if the site, or one of its heads, saw no token."""
        ranges = list(zip(self.min, self.max, strict=True))
        for low, high in ranges:
            if (low, high) != _EMPTY_RANGE and not -math.inf < low <= high < math.inf:
                raise ValueError(f"{low} to {high} is not a finite range")
        if _EMPTY_RANGE in ranges:
            return None
        by_head = [max(-low, high) for low, high in ranges]
        return by_head if self.per_head else by_head[0]


_RANGES = TypeAdapter(dict[str, _Range])
_MULTIPLIERS = TypeAdapter(dict[str, float | list[float]])
_SCALES = TypeAdapter(dict[str, Annotated[StrictFloat, Field(gt=0, allow_inf_nan=False)]])


@dataclass(frozen=True)
class Ranges:
    """The activation ranges and tuned KV scales of a calibration, by the checkpoint's names."""

    amax: AmaxBySite
    tuned_scales: dict[str, float]
    has_draft: bool
    manifest: Manifest | None
    """None if AngelSlim wrote the folder."""
    notes: list[str]

    @classmethod
    def load(cls, folder: Folder | None) -> Self:
        """A job with no statistics has no folder, and gets no ranges."""
        if folder is None:
            return cls({}, {}, has_draft=False, manifest=None, notes=[])
        manifest = checked_manifest(folder)
        present = manifest.files.keys() if manifest else folder.files().keys()
        if file_names.ACTIVATIONS not in present:
            raise StageError(
                Cause.INVALID_SPEC,
                f"no statistics at {folder.uri}: it has no {file_names.ACTIVATIONS}",
            )
        # Where the draft model repeats a key, the main model's is read last and stays.
        files = {
            f: read_amax(folder, f, manifest) for f in reversed(file_names.RANGES) if f in present
        }
        amax: AmaxBySite = {
            key: value
            for each in files.values()
            for key, value in each.items()
            if value is not None
        }
        tuned = {
            key: scale
            for file in _TUNED
            if file in present
            for key, scale in _read(folder, file, _SCALES).items()
        }
        listed = [key for ranges in files.values() for key in ranges]
        amax, notes = fill_gaps(amax, listed)
        return cls(amax, tuned, any(files.get(file) for file in _DRAFTS), manifest, notes)

    @property
    def collected(self) -> CollectedStats:
        caches = [value for key, value in self.amax.items() if key.endswith("_cache")]
        if not caches:
            return CollectedStats("none", self.has_draft)
        return CollectedStats(
            "per-head" if isinstance(caches[0], list) else "per-tensor", self.has_draft
        )


def folder_digest(folder: Folder) -> str:
    """Returns a digest that changes with any statistic. A manifest holds the others' hashes."""
    present = folder.files()
    files = (
        [file_names.MANIFEST] if file_names.MANIFEST in present else [*file_names.RANGES, *_TUNED]
    )
    return digest({file: digest_of_bytes(folder.stream(file)) for file in files if file in present})


def read_amax(
    folder: Folder, file: str, manifest: Manifest | None
) -> dict[str, float | list[float] | None]:
    """Returns the largest magnitude of each site in one file, or None if the site saw no token."""
    amax: dict[str, float | list[float] | None] = {}
    for key, entry in _read(folder, file, _RANGES).items():
        if entry.per_head and not key.endswith("_cache"):
            raise _malformed(folder, file, f"{key}: only K and V have a range a head")
        try:
            amax[key] = entry.amax()
        except ValueError as error:
            raise _malformed(folder, file, f"{key}: {error}") from error
        if manifest is None and is_placeholder(entry.min, entry.max):
            amax[key] = None
    return amax


def read_multipliers(folder: Folder, present: Collection[str]) -> dict[str, list[float]]:
    """Returns what the KV search chose for each site: one multiplier, or one for each head."""
    for file in (file_names.MULTIPLIERS_PER_HEAD, file_names.MULTIPLIERS):
        if file in present:
            chosen = _read(folder, file, _MULTIPLIERS).items()
            return {key: each if isinstance(each, list) else [each] for key, each in chosen}
    return {}


def read_manifest(folder: Folder) -> Manifest | None:
    """Returns None if AngelSlim wrote the folder. No other file is read or hashed."""
    present = folder.files()
    if file_names.MANIFEST not in present:
        if lock_file("calibration") in present or file_names.STATISTICS in present:
            raise StageError(
                Cause.STAGE_OUT_OF_ORDER,
                f"{folder.uri} has no {file_names.MANIFEST}: its calibration has not finished",
            )
        return None
    try:
        return Manifest.model_validate_json(folder.read(file_names.MANIFEST))
    except ValidationError as error:
        raise StageError(
            Cause.INVALID_SPEC,
            f"{folder.uri}/{file_names.MANIFEST} is damaged or from a newer quantcal",
        ) from error


def checked_manifest(folder: Folder) -> Manifest | None:
    """Returns the manifest, after checking every file in the folder against its hash there."""
    if (manifest := read_manifest(folder)) is None:
        return None
    present = folder.files()
    for file, expected in manifest.files.items():
        if file not in present or digest_of_bytes(folder.stream(file)) != expected:
            raise StageError(
                Cause.COUNT_MISMATCH,
                f"{folder.uri}/{file} is missing or was edited: delete {file_names.MANIFEST} "
                "and run the job that wrote it again to restore it",
            )
    return manifest


def _read(folder: Folder, file: str, form: TypeAdapter[dict[str, Value]]) -> dict[str, Value]:
    try:
        entries = form.validate_python(json.loads(folder.read(file)))
    except ValidationError as error:
        raise _malformed(folder, file, explain(error).partition("; ")[0]) from error
    except ValueError as error:
        raise _malformed(folder, file, f"not valid JSON ({error})") from error
    return {module_key(key): value for key, value in entries.items()}


def _malformed(folder: Folder, file: str, problem: str) -> StageError:
    return StageError(Cause.INVALID_SPEC, f"{folder.uri}/{file}: {problem}")


def tuned_scale_key(cache: str, head: int | None = None) -> str:
    """In the tuned scales, `L.self_attn.attn.k_cache` has the key `L.self_attn.k_cache.scale`."""
    parent, _, side = cache.rsplit(".", 2)
    return f"{parent}.{side}.scale" if head is None else f"{parent}.{side}.head_{head}.scale"
