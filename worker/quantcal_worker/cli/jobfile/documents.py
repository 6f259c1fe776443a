"""Reads a file's YAML or JSON documents as plain data, as kubectl would read them."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from quantcal_api.job import KIND
from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError

_LARGEST_BYTES = 8 * 2**20
_DEEPEST = 64
_MOST_VALUES = 100_000
"""The most values in a file, with every alias expanded. PyYAML takes seconds to read that many."""

# If one of these sections is left empty, YAML reads it as absent, though its defaults were meant.
_SWITCHES = (
    "spec.calibration.kvCache",
    "spec.calibration.kvCache.search",
    "spec.quantization",
    "spec.quantization.kvCache",
    "spec.verification.serving",
)
_NOT_TEXT = re.compile(r"[\x00\ud800-\udfff]")


def _check_switches(job: yaml.Node) -> None:
    for switch in _SWITCHES:
        node = _node_at(job, switch)
        if node and node.tag.endswith(":null") and not node.value:
            line, name = node.start_mark.line + 1, switch.rpartition(".")[2]
            raise ValueError(f"line {line}: write `{name}: {{}}` to turn it on, or remove it")


def _node_at(root: yaml.Node, path: str) -> yaml.Node | None:
    node: yaml.Node | None = root
    for name in path.split("."):
        fields = node.value if isinstance(node, yaml.MappingNode) else ()
        node = next((value for key, value in fields if key.value == name), None)
    return node


class _Loader(yaml.SafeLoader):
    _nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._nodes += 1
        if self._nodes > _MOST_VALUES:
            raise ValueError(f"it holds over {_MOST_VALUES:,} values, too many for a job file")
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        items = _node_at(node, "items")
        for each in items.value if isinstance(items, yaml.SequenceNode) else [node]:
            kind = _node_at(each, "kind")
            if kind is None or kind.value == KIND:
                _check_switches(each)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            line, name = key.start_mark.line + 1, key.value
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"line {line} has a list or a mapping as a key")
            if name in seen:
                raise ValueError(f"line {line} repeats `{name}`")
            seen.add(name)
        return super().construct_mapping(node, deep)


# PyYAML wants a point and a signed exponent, and so takes 1e-3 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_documents(path: Path) -> list[Any]:
    """Returns the documents that are not empty, with a Kubernetes List replaced by its items."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise StageError(Cause.INVALID_SPEC, f"cannot read {path}: {error.strerror}") from error
    if len(content) > _LARGEST_BYTES:
        raise StageError(Cause.INVALID_SPEC, f"{path} is over 8 MiB, too large for a job file")
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        if language == "JSON":
            documents = [json.loads(content, object_pairs_hook=_without_repeats)]
        else:
            documents = list(yaml.load_all(content, _Loader))
        _check_values(documents)
    except RecursionError as error:
        raise StageError(Cause.INVALID_SPEC, f"{path} is nested too deeply") from error
    # A value with a tag, such as `!!int ""`, fails in whatever way its constructor does.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:
        if isinstance(error, yaml.MarkedYAMLError):
            # PyYAML would quote the line, cut short, and the line may hold a credential.
            for mark in filter(None, (error.context_mark, error.problem_mark)):
                mark.buffer = None
        problem = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        if language == "YAML" and content.lstrip().startswith(b"{"):
            problem += ". If the file is JSON, end its name in .json"
        message = f"{path} is not valid {language}: {problem}"
        raise StageError(Cause.INVALID_SPEC, message) from error
    return [item for each in documents for item in _items(each) if item is not None]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object repeats `{name}`")
    return dict(pairs)


def _check_values(documents: list[Any]) -> None:
    for count, value in enumerate(_values(documents, 0)):
        if count > _MOST_VALUES:
            raise ValueError(f"its values and aliases expand to over {_MOST_VALUES:,} values")
        if isinstance(value, bytes | set) or (isinstance(value, str) and _NOT_TEXT.search(value)):
            raise ValueError("it holds a value that is neither text nor a number")


def _values(value: Any, depth: int) -> Iterator[Any]:
    if depth > _DEEPEST:
        raise RecursionError
    yield value
    if isinstance(value, dict | list | tuple):
        for inner in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _values(inner, depth + 1)


def _items(document: Any) -> list[Any]:
    match document:
        case {"kind": str(kind), "items": list(items)} if kind.endswith("List"):
            return items
    return [document]
