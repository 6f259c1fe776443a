"""Loads tasks from lm-eval and from `taskPath`, and keeps their code from running unasked."""

import difflib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Final, NoReturn
from unittest.mock import patch

import datasets
import lm_eval.tasks
import lm_eval.utils
from jinja2 import StrictUndefined
from jinja2.exceptions import SecurityError
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.tasks import TaskManager, _yaml_loader

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.common.digests import digest, digest_of_bytes
from quantcal_worker.common.errors import StageError
from quantcal_worker.common.sizes import format_size
from quantcal_worker.common.versions import version
from quantcal_worker.storage import Folder, atomic_files

_MOST_BYTES: Final = 2**30
_BUILT_IN: Final = Path(lm_eval.tasks.__file__).resolve().parent

_RUNS_TEXT: Final = re.compile(
    rb"(?<![.\w])(eval|exec)\(|\b(parse_expr|sympify)\(|trust_remote_code|subprocess|os\.system"
)
"""Not every task of lm-eval that runs its data, its settings or the answers is marked as unsafe."""
_FILE_READERS: Final = ("json", "csv", "parquet", "text", "arrow")


class _WouldRunCode(BaseException):
    """This is no `Exception`, because lm-eval catches those and goes on."""


@dataclass(frozen=True)
class TaskLibrary:
    folder: Path
    """A copy of `taskPath`. It is the working directory, so tasks find their data in it."""
    digest: str
    trusts_code: bool

    def load(self, name: str) -> dict[str, Any]:
        """Returns lm-eval's tasks and groups for a name, with their data."""
        manager = TaskManager(include_path=self.folder, include_defaults=False)
        if name not in manager.all_subtasks:  # A group of the user's may name lm-eval's tasks.
            manager.task_index.update(_built_in() | manager.task_index)
        if name not in manager.task_index:
            self._refuse_unknown(name, manager.task_index)
        loaded: dict[str, Any] = manager.load([name])
        for task in loaded["tasks"].values():
            if getattr(task, "UNSAFE_CODE", False) and not self.trusts_code:
                raise _WouldRunCode("what the model writes")
        return loaded

    def _refuse_unknown(self, name: str, known: Iterable[str]) -> NoReturn:
        for path in sorted(self.folder.rglob("*.yaml")):
            # lm-eval passes over a file that it cannot read, which may be the one that is meant.
            _yaml_loader.load_yaml(path, resolve_func=False)
        advice = "A task of your own is a file that ends in .yaml, in verification.taskPath"
        if similar := difflib.get_close_matches(name.lower(), known):
            advice = f"Did you mean {' or '.join(similar)}?"
        raise StageError(Cause.INVALID_SPEC, f"verification.tasks: {name} is unknown. {advice}")


@contextmanager
def open_library(spec: Spec) -> Iterator[TaskLibrary]:
    """Tasks must be used within this, since their templates and metrics run as they are used."""
    # Otherwise each dataset and metric that is loaded is reported to a counter.
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.disable_progress_bars()
    trusts_code = spec.verification.trust_task_code
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        uri = spec.verification.task_path
        hashes = _copy(Folder.open(uri, spec.storage), folder) if uri else {}
        stack.enter_context(chdir(folder))
        load = partial(_load_dataset, datasets.load_dataset, folder / ".cache")
        stack.enter_context(patch("datasets.load_dataset", load))
        for target, replacement in () if trusts_code else _guards().items():
            stack.enter_context(patch(target, replacement))
        yield TaskLibrary(folder, digest(version("lm_eval"), hashes), trusts_code)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns whatever lm-eval raises for a task into an error that names the task."""
    try:
        yield
    except (_WouldRunCode, SecurityError) as error:
        what = error if isinstance(error, _WouldRunCode) else "Python from a template"
        raise StageError(
            Cause.INVALID_SPEC,
            f"the task {name} would run {what}. If you trust it, set verification.trustTaskCode",
        ) from error
    except StageError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise StageError(
            Cause.INVALID_DATASET, f"the task {name} or its data cannot be used: {problem}"
        ) from error


@cache
def _built_in() -> dict[str, Any]:
    """Lists lm-eval's thousands of tasks, which takes seconds."""
    return dict(TaskManager().task_index)


def _load_dataset(load: Any, cache: Path, /, path: str, *args: Any, **settings: Any) -> Any:
    """Only the Hub's datasets stay in the usual cache. The user's own rows may be private."""
    if path in _FILE_READERS or Path(path).exists():
        settings["cache_dir"] = str(cache)
    return load(path, *args, **settings)


def _copy(source: Folder, target: Path) -> dict[str, str]:
    """Returns the SHA-256 of each file."""
    listed = source.files(recursive=True)
    files = [
        name
        for name in listed
        if not any(p.startswith((".", "__pycache__")) for p in name.split("/"))
    ]
    if not files:
        raise StageError(
            Cause.INVALID_SPEC, f"verification.taskPath: {source.uri} is no folder with files"
        )
    if sum(listed[name].size for name in files) > _MOST_BYTES:
        raise StageError(
            Cause.INVALID_SPEC,
            f"verification.taskPath: {source.uri} holds over {format_size(_MOST_BYTES)}: give the "
            "tasks a folder of their own",
        )
    hashes = {}
    for name in files:
        content = source.read(name)
        atomic_files.write(target / name, [memoryview(content)])
        hashes[name] = digest_of_bytes([content])
    return hashes


@cache
def _guards() -> dict[str, object]:
    """Returns a replacement for each function by which a task or its data could run code."""
    import_function = _yaml_loader._import_func_in_yml

    def import_built_in(name: str, folder: Path) -> object:
        if not folder.resolve().is_relative_to(_BUILT_IN):
            _refuse(f"the function {name}")
        if any(_RUNS_TEXT.search(path.read_bytes()) for path in folder.glob("*.py")):
            _refuse(f"lm-eval's {folder.name}, which can run text as code")
        return import_function(name, folder)

    templates = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    templates.filters = lm_eval.utils.env.filters
    return {
        "lm_eval.tasks._yaml_loader._import_func_in_yml": import_built_in,
        "lm_eval.utils.env": templates,
        "evaluate.load": partial(_refuse, "a metric that is not lm-eval's own"),
    }


def _refuse(what: str, *_: object, **__: object) -> NoReturn:
    raise _WouldRunCode(what)
