"""Local paths as users write them."""

import os
from pathlib import Path


def resolved(path: str, base: Path = Path()) -> str:
    """Absolute, and past every link but one to a file, whose own name tells its format."""
    whole = base / os.path.expanduser(path)  # noqa: PTH111 - pathlib's can raise
    if os.path.isfile(whole):  # noqa: PTH113 - so can this
        return str(Path(os.path.realpath(whole.parent), whole.name))
    return os.path.realpath(whole)
