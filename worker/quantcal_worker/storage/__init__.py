"""Keeps files on a disk, a PersistentVolumeClaim or an object store. Every write is atomic.

Start with `folder`, whose backend is `local` or `bucket`. `safetensors`, `tensor_stream` and
`array_file` read and write tensor files.
"""

from quantcal_worker.storage.backend import File
from quantcal_worker.storage.folder import Folder
from quantcal_worker.storage.mounts import cache_root, claim_path

__all__ = ["File", "Folder", "cache_root", "claim_path"]
