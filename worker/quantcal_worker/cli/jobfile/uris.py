"""Refuses credentials in a spec's URIs, and resolves its local paths from the job file's folder."""

import errno
import re
from pathlib import Path
from typing import Any

from pydantic.alias_generators import to_camel

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common import paths
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.redact import mask_urls

_FIELDS = (
    ("model", "uri"),
    ("dataset", "uri"),
    ("verification", "dataset", "uri"),
    ("verification", "task_path"),
    ("calibration", "from_"),
    ("output", "uri"),
    ("output", "calibration_uri"),
    ("output", "model_uri"),
    ("storage", "endpoint"),
)
_MISTAKES = {
    r"\w+:/(?!/)": "lacks a slash after its scheme",
    r"\$": "begins with a variable, and none is expanded",
}
"""Beginnings of URIs that, taken as local paths, would make folders named `s3:` or `$HOME`."""


def refuse_credentials(spec: Spec) -> None:
    for field, uri in _uris(spec).items():
        if mask_urls(uri) != uri:
            raise StageError(
                Cause.INVALID_SPEC,
                f"{_name(field)} holds a credential: remove it, and use storage.secretName, or "
                "environment variables outside a cluster",
            )


def with_absolute_paths(spec: Spec, base: Path) -> Spec:
    for field, uri in _uris(spec).items():
        for start, mistake in _MISTAKES.items():
            if re.match(start, uri):
                advice = "If it is a path, begin it with ./"
                raise StageError(Cause.INVALID_SPEC, f"{_name(field)} {mistake}. {advice}")
        if "://" not in uri:
            path = paths.resolved(uri, base)
            _check_path_is_valid(field, Path(path))
            spec = _replace_field(spec, field, path)
    return spec


def _check_path_is_valid(field: tuple[str, ...], path: Path) -> None:
    """Refuses a path that cannot exist. The stage that uses a path says whether it does exist."""
    try:
        path.stat()
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            message = f"{_name(field)} cannot be opened: {error.strerror}: {path}"
            raise StageError(Cause.INVALID_SPEC, message) from error


def _name(field: tuple[str, ...]) -> str:
    return ".".join(to_camel(part.rstrip("_")) for part in field)


def _uris(spec: Spec) -> dict[tuple[str, ...], str]:
    found: dict[tuple[str, ...], str] = {}
    for field in _FIELDS:
        value: Any = spec
        for name in field:
            value = value and getattr(value, name)
        if value:
            found[field] = value
    return found


def _replace_field(section: Any, field: tuple[str, ...], value: str) -> Any:
    name, rest = field[0], field[1:]
    return section.replace(
        **{name: _replace_field(getattr(section, name), rest, value) if rest else value}
    )
