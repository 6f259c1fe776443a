"""Finds a repository in a cache of the Hub's own layout, which other tools may also fill."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.file_download import repo_folder_name

from quantcal_api.spec import Storage
from quantcal_worker.storage import Folder, atomic_files


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


@dataclass(frozen=True)
class HubCache:
    """One repository in one cache. The cache may be read-only, so no write here has to succeed."""

    root: Path
    repository: str

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        with suppress(OSError, ValueError):
            if not is_commit(revision):
                revision = (self._folder / "refs" / revision).read_text().strip()
            if is_commit(revision) and self.snapshot(revision).is_dir():
                return revision
        return None

    def held(self, commit: str) -> dict[str, int]:
        """Returns the sizes of the files that the cache holds."""
        files = Folder.open(str(self.snapshot(commit)), Storage()).files(recursive=True)
        return {name: file.size for name, file in files.items()}

    def listing(self, commit: str) -> dict[str, int] | None:
        """Returns the sizes of all the commit's files, cached or not, if they were recorded."""
        with suppress(OSError, ValueError, AttributeError, TypeError):
            return {k: int(v) for k, v in json.loads(self._listing(commit).read_bytes()).items()}
        return None

    def record_listing(self, commit: str, sizes: dict[str, int]) -> None:
        if self.listing(commit) != sizes:
            with suppress(OSError):
                atomic_files.write_small(self._listing(commit), json.dumps(sizes).encode())

    def record_revision(self, revision: str, commit: str) -> None:
        """Records a branch's commit. The library does not, since it is only asked for commits."""
        if self.commit_of(revision) != commit and ".." not in revision:
            with suppress(OSError):
                atomic_files.write_small(self._folder / f"refs/{revision}", commit.encode())

    @property
    def _folder(self) -> Path:
        return self.root / repo_folder_name(repo_id=self.repository, repo_type="model")

    def _listing(self, commit: str) -> Path:
        return self._folder / "quantcal" / f"{commit}.json"
