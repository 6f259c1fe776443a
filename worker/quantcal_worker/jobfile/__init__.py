"""Reads a job file, or an AngelSlim config, into a spec whose local paths are absolute."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from quantcal_api.explaining import explain
from quantcal_api.job import API_VERSION, KIND, CalibrationJob
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker import progress
from quantcal_worker.angelslim.config import FlatConfig, is_flat_config
from quantcal_worker.angelslim.convert import to_spec
from quantcal_worker.errors import StageError
from quantcal_worker.jobfile.documents import read_documents
from quantcal_worker.jobfile.uris import anchored, refuse_credentials

_HEADER = {"apiVersion": API_VERSION, "kind": KIND}
_FLAT = (
    "a config of AngelSlim's vLLM calibration, which has keys such as model_path and output_dir "
    "at its top level"
)


@dataclass(frozen=True)
class LoadedJob:
    spec: Spec
    flat: FlatConfig | None = None
    """The AngelSlim config that the file holds, if it is one."""


def load_job(path: Path, name: str | None = None) -> LoadedJob:
    document, flat = _choose(path, name), None
    try:
        if isinstance(document, dict) and "compression" in document:
            raise ValueError(f"AngelSlim's nested configs are not read, only {_FLAT}")
        if is_flat_config(document):
            flat = FlatConfig.parse(document)
            document = {**_HEADER, "spec": to_spec(flat)}
        spec = CalibrationJob.model_validate(document, by_name=False).spec
    except ValueError as error:
        problem = explain(error, CalibrationJob) if isinstance(error, ValidationError) else error
        raise StageError(Cause.INVALID_SPEC, f"{path}: {problem}") from error

    refuse_credentials(spec)
    return LoadedJob(anchored(spec, path.absolute().parent), flat)


def convert(path: Path) -> str:
    """An AngelSlim config as the text of a job file."""
    if not is_flat_config(_choose(path, None)):
        raise StageError(Cause.INVALID_SPEC, f"{path} is not {_FLAT}")
    job = load_job(path)
    if job.flat and job.flat.ray_address:
        progress.warn("a job holds no ray_address: pass --ray-address to `quantcal run`")
    if job.flat and job.flat.verbose:
        progress.warn("a job holds no verbose: pass --verbose to `quantcal run`")
    name = re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[:63].strip("-") or "angelslim"
    fields = job.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return yaml.safe_dump({**_HEADER, "metadata": {"name": name}, "spec": fields}, sort_keys=False)


def _choose(path: Path, name: str | None) -> Any:
    """A file may also hold the job's Secret, its claim, and other jobs."""
    documents = read_documents(path)
    if len(documents) == 1 and name is None:
        return documents[0]
    jobs = [each for each in documents if isinstance(each, dict) and each.get("kind") == KIND]
    chosen = [job for job in jobs if name in (None, _name_of(job))]
    if len(chosen) == 1:
        return chosen[0]
    names = ", ".join(map(_name_of, jobs))
    if not jobs:
        problem = f"no document in it has `kind: {KIND}`"
    elif name is None:
        problem = f"it holds {len(jobs)} jobs, so choose one with --name: {names}"
    else:
        problem = f"{len(chosen) or 'none'} of its jobs are named {name}. It holds {names}"
    raise StageError(Cause.INVALID_SPEC, f"{path}: {problem}")


def _name_of(job: dict[Any, Any]) -> str:
    match job:
        case {"metadata": {"name": name}}:
            return str(name)
    return "one with no name"
