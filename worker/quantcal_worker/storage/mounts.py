"""Says where PersistentVolumeClaims and the cache are on this machine."""

import os
import shutil
from pathlib import Path

from quantcal_api.locations import CACHE_DIR_VARIABLE, CLAIMS_DIR


def claim_path(claim: str) -> Path:
    return Path(os.environ.get("QUANTCAL_CLAIMS_DIR", CLAIMS_DIR), claim)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "quantcal")
    return Path(os.environ.get(CACHE_DIR_VARIABLE) or default).expanduser()


def checkpoint_copy(key: str) -> Path:
    """Returns where a checkpoint is kept while an engine on this machine verifies it."""
    return cache_root() / "checkpoints" / key


def remove_checkpoint_copy(key: str) -> None:
    shutil.rmtree(checkpoint_copy(key), ignore_errors=True)
