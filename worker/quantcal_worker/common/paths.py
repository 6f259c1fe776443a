"""Resolves the local paths that users write, and follows their symbolic links."""

import os
from collections.abc import Iterator
from pathlib import Path

_MOST_LINKS = 40
"""The most symbolic links that Linux follows in one path."""


def resolved(path: str, base: Path = Path()) -> str:
    """Returns the real path, but keeps a link to a file, since its name tells the file's format."""
    whole = base / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser can raise
    if os.path.isfile(whole):  # noqa: PTH113 - Path.is_file can raise
        return str(Path(os.path.realpath(whole.parent), whole.name))
    return os.path.realpath(whole)


def link_targets(path: Path) -> Iterator[Path]:
    """Yields the path that each link names, on the way from `path` to its content."""
    for _ in range(_MOST_LINKS):
        # Path.is_symlink would raise in a folder that may not be read, which reading explains.
        if not os.path.islink(path):  # noqa: PTH114
            return
        path = path.parent / path.readlink()
        yield path
