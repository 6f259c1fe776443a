"""Refuses an output that would write over the job's inputs, or delete them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.paths import link_targets
from quantcal_worker.storage import Folder


def check_apart(source: Folder, name: str, written: Sequence[Folder]) -> None:
    """Refuses folders that overlap an input, which the message calls `name`."""
    for folder in written:
        if folder.is_within(source):
            raise _refusal(f"{folder.uri} is inside {name}")
        if source.is_within(folder):
            raise _refusal(f"{name} is inside {folder.uri}, whose files this job may delete")
    if not source.path:
        return
    local = {folder.path.resolve(): folder for folder in written if folder.path}
    for file in source.files(recursive=True):
        for link in _link_chain(source.path / file):
            if inside := next((f for path, f in local.items() if link.is_relative_to(path)), None):
                raise _refusal(
                    f"{file} of {name} is a link into {inside.uri}, whose files this job may delete"
                )


def _link_chain(path: Path) -> Iterator[Path]:
    """Yields the file and each link on the way to its content. Deleting any would lose it."""
    return (link.parent.resolve() / link.name for link in (path, *link_targets(path)))


def _refusal(problem: str) -> StageError:
    return StageError(Cause.INVALID_SPEC, f"{problem}: choose another output")
