"""Keeps jobs' outputs and datasets apart: no output is read as rows, and no rows lie in one."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from quantcal_api import locations
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.paths import link_targets
from quantcal_worker.dataset.files import DataFile
from quantcal_worker.storage import Folder

_LOCK = re.compile(r"\.quantcal-\w+\.json")
_WORK = re.compile(r"/work/([0-9a-f]{64}/|(pins|sources)/[0-9a-f]{32})")
_REPORT_START = re.compile(rb'\{\s*"formatVersion":\s*\d+,\s*"passed":')


def without_outputs(files: dict[str, DataFile]) -> dict[str, DataFile]:
    """Returns a folder's files without those that this job or any other wrote."""
    locks = [path for path in map(PurePosixPath, files) if _LOCK.fullmatch(path.name)]
    folders = tuple(f"{lock.parent}/" for lock in locks if lock.parent.name)
    # The top folder holds the user's rows too, so only the files that its locks list are left out.
    beside = {
        name for lock in locks if not lock.parent.name for name in _locked_names(files[lock.name])
    }
    return {
        name: file
        for name, file in files.items()
        if not (name.startswith(folders) or name in beside or _is_work_or_report(file))
    }


def _locked_names(lock: DataFile) -> list[str]:
    with suppress(ValueError):
        match json.loads(b"".join(lock.stream())):
            case {"files": list(names)}:
                return list(map(str, names))
    return []


def _is_work_or_report(file: DataFile) -> bool:
    name = file.uri.rpartition("/")[2]
    if name == locations.REPORT_DATA and _REPORT_START.match(next(file.stream(), b"")):
        return True
    return name == locations.REPORT_PAGE or bool(_WORK.search(file.uri))


def check_outside_output(files: Sequence[DataFile], spec: Spec) -> None:
    """Refuses a file that the job might overwrite or remove, or that is reached through one."""
    output, storage = spec.output, spec.storage
    uris = [locations.work_uri(output)]
    if spec.calibrates:
        uris.append(locations.calibration_uri(output))
    if spec.quantization:
        uris.append(locations.model_uri(output))
    folders = [Folder.open(uri, storage) for uri in uris]
    root = Folder.open(output.uri, storage)

    @cache
    def holder(uri: str) -> Folder | None:
        folder = Folder.open(uri, storage)
        return next(filter(folder.is_within, folders), None)

    for file in files:
        for uri in _aliases(file):
            parent, _, name = uri.rpartition("/")
            written = holder(parent or "/")
            if name in (locations.REPORT_DATA, locations.REPORT_PAGE):
                folder = Folder.open(parent or "/", storage)
                if folder.is_within(root) and root.is_within(folder):
                    written = root / name
            if written:
                raise StageError(
                    Cause.INVALID_SPEC,
                    f"the dataset's file {file.uri} is in the way of {written.uri}, which this "
                    "job writes and cleans: move the file, or choose another output",
                )


def _aliases(file: DataFile) -> Iterator[str]:
    """Yields the file's URI, and then the path that each link on the way to it names."""
    if file.uri.startswith("hf://"):
        return
    yield file.uri
    if file.path:
        yield from map(str, link_targets(file.path))
