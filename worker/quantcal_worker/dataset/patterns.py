"""Matches globs, and chooses the data files among all that a folder holds."""

import re
from collections.abc import Iterable

from fsspec.utils import glob_translate

from quantcal_api.spec import DatasetFormat
from quantcal_worker.dataset.files import format_by_name
from quantcal_worker.dataset.limits import refusal

_NOT_DATA = re.compile(
    r"(^|/)([._~]|(readme|licen[cs]e)(\.[^/]*|[-_][^/]*\.(txt|md))?$"
    r"|(dataset_(infos?|dict)|state|config)\.json$)",
    re.IGNORECASE,
)
_ALIKE = {"jsonl": "json"}
"""Formats that count as one, so that a folder may mix them."""


def split_glob(path: str, wildcards: str = "*?[") -> tuple[str, str]:
    """Splits a path into the folder before its first wildcard and the glob, which may be empty."""
    if not (wildcard := re.search(f"[{re.escape(wildcards)}]", path)):
        return path, ""
    cut = path.rfind("/", 0, wildcard.start())
    return path[: max(cut, 0)], path[cut + 1 :]


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    try:
        glob = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise refusal(f"the glob {pattern} may hold `**` only between slashes: **/*") from error
    return list(filter(glob.match, visible(names)))


def visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not _NOT_DATA.search(name))


def data_files(uri: str, names: Iterable[str], wanted: DatasetFormat | None) -> list[str]:
    """Returns the files of one format. Those of a second are the same rows again, or notes."""
    names = visible(names)
    by_format: dict[str, list[str]] = {}
    for name in names:
        if file_format := format_by_name(name):
            by_format.setdefault(_ALIKE.get(file_format, file_format), []).append(name)
    if wanted:
        return by_format.get(_ALIKE.get(wanted, wanted), names)
    if len(by_format) > 1:
        found = ", ".join(f"{each} ({files[0]})" for each, files in by_format.items())
        raise refusal(
            f"{uri} holds files of several formats: {found}. Choose with `format`, or a glob"
        )
    return next(iter(by_format.values()), [])
