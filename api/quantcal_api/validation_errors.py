"""Turns pydantic's validation errors into messages for the author of a document."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

Path = tuple[str, ...]

_MOST_PROBLEMS = 8


def explain(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    """Returns one line that names each wrong field. Given the `model`, it suggests names too."""
    known, errors = dict(_fields(model)), error.errors()
    problems = []
    for problem in errors[:_MOST_PROBLEMS]:
        place, text = ".".join(map(str, problem["loc"])), _describe(problem, known)
        problems.append(f"{place}: {text}" if place else text)
    if len(errors) > _MOST_PROBLEMS:
        problems.append(f"and {len(errors) - _MOST_PROBLEMS} more")
    return "; ".join(problems)


def _describe(problem: ErrorDetails, known: dict[Path, FieldInfo]) -> str:
    text = problem["msg"].removeprefix("Value error, ")
    path = tuple(part for part in problem["loc"] if isinstance(part, str))
    match problem["type"]:
        case "extra_forbidden":
            meant = _nearest(path, list(known))
            return f"unknown field. Did you mean {meant}?" if meant else "unknown field"
        case "string_type" if isinstance(problem["input"], int | float):
            return "must be text: put it in quotes"
        case "model_type":
            first = next((inner[-1] for inner in known if inner[:-1] == path), None)
            return "must be a mapping of fields" + (f", such as {first}" if first else "")
        case "string_pattern_mismatch" if path in known and (about := known[path].description):
            return f"{about.partition('. ')[0].rstrip('.')}. {text}"
    return text


def _nearest(wrong: Path, known: list[Path]) -> str | None:
    """Returns a similar name at the same depth, or else the whole path of one at another."""

    def bare(name: str) -> str:
        return name.lower().replace("_", "").replace("-", "")

    beside = {bare(path[-1]): path[-1] for path in known if path[:-1] == wrong[:-1]}
    shallow_last = sorted(known, key=len, reverse=True)
    anywhere = {bare(path[-1]): ".".join(path) for path in shallow_last}
    for names, likeness in ((beside, 0.85), (anywhere, 0.85), (beside, 0.6)):
        if near := difflib.get_close_matches(bare(wrong[-1]), names, 1, likeness):
            return names[near[0]]
    return None


def _fields(annotation: Any) -> Iterator[tuple[Path, FieldInfo]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (field.alias or name,), field
            for rest, deeper in _fields(field.annotation):
                yield (field.alias or name, *rest), deeper
    for inner in get_args(annotation):
        yield from _fields(inner)
