"""Folders on a disk, a claim or an object store. Every write appears whole or not at all."""

from quantcal_worker.storage.backend import File
from quantcal_worker.storage.folder import Folder
from quantcal_worker.storage.mounts import cache_root, claim_path

__all__ = ["File", "Folder", "cache_root", "claim_path"]
