"""Finds the train split of a Hub dataset, from its card or else from its files' names."""

import re
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from quantcal_api.spec import Dataset
from quantcal_worker.common.errors import StageError
from quantcal_worker.dataset.limits import refusal
from quantcal_worker.dataset.patterns import data_files, matching

_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_OTHER = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_SHOWN = 12


class _Split(BaseModel):
    split: str
    path: str | list[str]


class _Config(BaseModel):
    """An entry of `configs` in the dataset's card."""

    config_name: str | int = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str] | list[_Split] = "**"

    @property
    def splits(self) -> dict[str, list[str]]:
        """Returns the globs of each split."""
        splits: dict[str, list[str]] = {}
        for entry in _as_list(self.data_files):
            split = entry if isinstance(entry, _Split) else _Split(split="train", path=entry)
            for glob in _as_list(split.path):
                parts = f"{self.data_dir}/{glob}".split("/")
                path = "/".join(part for part in parts if part not in ("", "."))
                splits.setdefault(split.split, []).append(path)
        return splits


def train_split(dataset: Dataset, names: Collection[str], card_configs: object) -> list[str]:
    try:
        configs = TypeAdapter(list[_Config]).validate_python(card_configs)
    except ValidationError:
        configs = []
    if not configs:
        return _by_name(dataset, names)

    chosen = [each for each in configs if each.default or each.config_name == "default"] or configs
    if len(chosen) > 1:
        globs = {str(each.config_name): _main_globs(each) for each in chosen}
        raise _ambiguity_error(dataset, "configs", globs)
    splits = chosen[0].splits
    if "train" not in splits and len(splits) > 1:
        raise _ambiguity_error(dataset, "splits, and none is `train`", splits)
    found = sorted({name for glob in _main_globs(chosen[0]) for name in matching(glob, names)})
    return found if "data_files" in chosen[0].model_fields_set else _by_name(dataset, found)


def _main_globs(config: _Config) -> list[str]:
    return config.splits.get("train") or next(iter(config.splits.values()), [])


def _by_name(dataset: Dataset, names: Collection[str]) -> list[str]:
    train = data_files(dataset.uri, filter(_TRAIN.search, names), dataset.format)
    files = train or data_files(dataset.uri, names, dataset.format)
    # Shards differ only in their numbers, and perhaps a hash.
    groups: dict[str, list[str]] = {}
    for name in files:
        groups.setdefault(re.sub(r"[0-9a-f]{16,}|\d+", "*", name), []).append(name)
    if len(groups) > 1:
        wanted = {glob: found for glob, found in groups.items() if not _OTHER.search(glob)}
        if len(wanted) != 1:
            raise _ambiguity_error(dataset, "sets of files", {glob: [glob] for glob in groups})
        return next(iter(wanted.values()))
    return files


def _ambiguity_error(dataset: Dataset, what: str, globs: dict[str, list[str]]) -> StageError:
    choices = [
        name if paths == [name] else f"{name} ({' and '.join(paths)})"
        for name, paths in globs.items()
    ]
    more = f" and {len(choices) - _SHOWN} more" if len(choices) > _SHOWN else ""
    example = next((path for paths in globs.values() for path in paths), "PATH")
    return refusal(
        f"{dataset.uri} has several {what}: {', '.join(choices[:_SHOWN])}{more}. "
        f"Name the files, as in {dataset.uri.rstrip('/')}/{example}"
    )


def _as_list(value: str | list[str] | list[_Split]) -> list[Any]:
    return [value] if isinstance(value, str) else value
