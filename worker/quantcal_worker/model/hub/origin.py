"""Reads a model on the Hub at one commit. A cache stands in while the Hub is out of reach."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants, is_offline_mode
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from quantcal_api.locations import CACHE_DIR_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_api.spec import Model, Storage
from quantcal_worker.common import progress
from quantcal_worker.common.digests import digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.model.config import CONFIG
from quantcal_worker.model.hub.cache import HubCache, is_commit
from quantcal_worker.model.hub.client import HubClient, HubUnavailableError
from quantcal_worker.model.hub.spool import Spool
from quantcal_worker.model.origin import ByteRange
from quantcal_worker.storage import File, Folder, cache_root
from quantcal_worker.storage.backend import ReadRange, parallel_map


class HubOrigin:
    def __init__(self, model: Model, claim: Path | None) -> None:
        repository, revision = _parse(model)
        self._hub = HubClient(repository)
        caches = [HubCache(root, repository) for root in _cache_roots(claim)]
        self._cache = caches[0]
        self.outage: StageError | None = None
        # A commit never changes, so the stages after `prepare` need not ask again.
        if is_commit(revision) and (sizes := self._cache.listing(revision)):
            self._commit = revision
        else:
            self._commit, sizes = self._look_up(revision, caches)
        self.commit: str | None = self._commit
        self.is_listed = not self.outage or self._cache.listing(self._commit) is not None
        self.files = {name: File(size, self._commit) for name, size in sizes.items()}

    def read(self, name: str, start: int, end: int) -> memoryview:
        if (self._snapshot / name).exists():
            return Folder.open(str(self._snapshot), Storage()).read_range(name, start, end)
        return self._hub.read(self._commit, name, start, end)

    def batch_reader(self, batches: Iterable[Iterable[ByteRange]]) -> ReadRange:
        """Asks a CDN for each range. A mirror may count requests, so its ranges are joined."""
        spool = Spool(partial(self._hub.stream, self._commit), batches)

        def read(name: str, start: int, end: int) -> memoryview:
            if (self._snapshot / name).exists() or self._hub.is_on_cdn(self._commit, name):
                return self.read(name, start, end)
            return spool.read(name, start, end)

        return read

    def fetch(self, names: Collection[str]) -> Path:
        missing = [name for name in names if not (self._snapshot / name).exists()]
        download = partial(self._hub.download, self._commit, cache=self._cache.root)
        parallel_map(download, missing)
        # The listing is recorded last, so that it names no side file that the cache lacks.
        if not self.outage:
            self._cache.record_listing(self._commit, {n: f.size for n, f in self.files.items()})
        return self._snapshot

    def sha256(self, name: str) -> str:
        """Returns the hash that the Hub states for a large file, and reads any other file."""
        if stated := self._stated_hashes.get(name):
            return stated
        if (self._snapshot / name).exists():
            return digest_of_bytes(Folder.open(str(self._snapshot), Storage()).stream(name))
        return digest_of_bytes(self._hub.stream(self._commit, name, 0, self.files[name].size))

    @cached_property
    def _stated_hashes(self) -> dict[str, str]:
        if self.outage:
            return {}
        is_cached = any(self._snapshot.glob("*.safetensors"))
        try:
            # Listing the hashes would wait out an outage, so one quick request goes first.
            self._hub.revision_info(self._commit, retry=not is_cached)
            return self._hub.hashes(self._commit)
        except StageError:
            if not is_cached:
                raise
            return {}

    @property
    def _snapshot(self) -> Path:
        return self._cache.snapshot(self._commit)

    def _look_up(self, revision: str, caches: list[HubCache]) -> tuple[str, dict[str, int]]:
        """Returns the commit and its files' sizes. In an outage the fullest cache gives them."""
        copies = [(c, commit, c.held(commit)) for c in caches if (commit := c.commit_of(revision))]
        has_weights = any(name.endswith(".safetensors") for *_, held in copies for name in held)
        try:
            commit = self._hub.revision_info(revision, retry=not has_weights)["sha"]
            sizes = self._cache.listing(commit) or dict(self._hub.sizes(commit))
        except HubUnavailableError as outage:
            if not copies:
                raise
            self._cache, commit, held = max(copies, key=lambda copy: sum(copy[2].values()))
            self.outage = outage
            if not is_offline_mode() and not is_commit(revision):
                progress.warn(f"the Hub cannot be reached, so {revision} is the cache's {commit}")
            return commit, self._cache.listing(commit) or held
        if CONFIG in sizes and not is_commit(revision):
            # A branch must lead to a snapshot. If this fails, so will the read, and say why.
            with suppress(StageError):
                self._hub.download(commit, CONFIG, self._cache.root)
                self._cache.record_revision(revision, commit)
        return commit, sizes


def _parse(model: Model) -> tuple[str, str]:
    repository, _, inline = model.uri.removeprefix("hf://").strip("/").partition("@")
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise StageError(Cause.INVALID_MODEL, f"{model.uri} is not hf://ORG/NAME") from error
    inline = unquote(inline)
    # Later stages give the commit that the URI's revision was resolved to.
    if inline and model.revision not in (None, inline) and not is_commit(model.revision or ""):
        raise StageError(
            Cause.INVALID_SPEC, f"{model.uri} and model.revision name two revisions: keep one"
        )
    return repository, model.revision or inline or "main"


def _cache_roots(claim: Path | None) -> list[Path]:
    """Returns the caches. The first is written to, and others are read only in an outage."""
    if claim:
        return [claim / "hub"]
    own = [cache_root() / "hub"] if os.environ.get(CACHE_DIR_VARIABLE) else []
    return [*own, Path(constants.HF_HUB_CACHE)]
