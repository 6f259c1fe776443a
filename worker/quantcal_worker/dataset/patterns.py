"""Globs, and the choice of data files among all that a folder holds."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from quantcal_api.spec import DatasetFormat
from quantcal_worker.dataset.containers import format_by_name
from quantcal_worker.dataset.limits import refusal

_NOT_DATA = re.compile(
    r"(^|/)([._~]|(readme|licen[cs]e)(\.[^/]*|[-_][^/]*\.(txt|md))?$"
    r"|(dataset_(infos?|dict)|state|config)\.json$)",
    re.IGNORECASE,
)


def split_glob(path: str, wildcards: str = "*?[") -> tuple[str, str]:
    """The folder that precedes the first wildcard, and the rest, which is empty if none does."""
    if not (wildcard := re.search(f"[{re.escape(wildcards)}]", path)):
        return path, ""
    cut = path.rfind("/", 0, wildcard.start())
    return path[: max(cut, 0)], path[cut + 1 :]


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    parts = re.sub(r"(\*\*/)+", "**/", pattern).split("/")
    return [name for name in visible(names) if _matches(parts, name.split("/"))]


def visible(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not _NOT_DATA.search(name))


def data_files(uri: str, names: Iterable[str], wanted: DatasetFormat | None) -> list[str]:
    """Those of one format: a second one is the same rows again, or someone's notes."""
    names = visible(names)
    kinds: dict[str, list[str]] = {}
    for name in names:
        if kind := format_by_name(name):
            kinds.setdefault(kind, []).append(name)
    if wanted:
        return kinds.get("json" if wanted == "jsonl" else wanted, names)
    if len(kinds) > 1:
        found = ", ".join(f"{kind} ({files[0]})" for kind, files in kinds.items())
        raise refusal(
            f"{uri} holds files of several formats: {found}. Choose with `format`, or a glob"
        )
    return next(iter(kinds.values()), [])


def _matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    if not (pattern and parts):
        return not (pattern or parts)
    if pattern[0] == "**":
        return not pattern[1:] or _matches(pattern[1:], parts) or _matches(pattern, parts[1:])
    return fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:])
