"""Says what is wrong with a document in its author's terms."""

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

Path = tuple[str, ...]

_MOST_PROBLEMS = 8


def explain(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    """One line that names each offending field. With the `model`, it suggests right names."""
    problems, known = [], dict(_fields(model))
    for problem in error.errors():
        text = problem["msg"].removeprefix("Value error, ")
        path = tuple(str(part) for part in problem["loc"] if not isinstance(part, int))
        if problem["type"] == "extra_forbidden":
            meant = _nearest(path, list(known))
            text = f"unknown field. Did you mean {meant}?" if meant else "unknown field"
        elif problem["type"] == "string_type" and isinstance(problem["input"], int | float):
            text = "must be text: put it in quotes"
        elif problem["type"] == "model_type":
            first = next((inner[-1] for inner in known if inner[:-1] == path), None)
            text = "must be a mapping of fields" + (f", such as {first}" if first else "")
        elif problem["type"] == "string_pattern_mismatch" and path in known:
            about = (known[path].description or "").partition(". ")[0].rstrip(".")
            text = f"{about}. {text}" if about else text
        place = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{place}: {text}" if place else text)
    more = len(problems) - _MOST_PROBLEMS
    return "; ".join(problems[:_MOST_PROBLEMS] + [f"and {more} more"] * (more > 0))


def _nearest(wrong: Path, known: list[Path]) -> str | None:
    """A name beside it, or else the whole path of one that belongs at another depth."""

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
