"""Reads a job file, or an AngelSlim config, into a spec. Start reading at `load_job`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from quantcal_api.job import API_VERSION, KIND, CalibrationJob
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_api.validation_errors import explain
from quantcal_worker.cli import angelslim
from quantcal_worker.cli.jobfile.documents import read_documents
from quantcal_worker.cli.jobfile.uris import refuse_credentials, with_absolute_paths
from quantcal_worker.common import progress
from quantcal_worker.common.errors import StageError

_HEADER = {"apiVersion": API_VERSION, "kind": KIND}


@dataclass(frozen=True)
class LoadedJob:
    """A spec, and the two command-line options that an AngelSlim config can set too."""

    spec: Spec
    ray_address: str | None = None
    verbose: bool = False


def load_job(path: Path, name: str | None = None) -> LoadedJob:
    document, ray_address, verbose = _choose(path, name), None, False
    try:
        if config := angelslim.read_config(document):
            document = {**_HEADER, "spec": angelslim.to_spec(config)}
            ray_address, verbose = config.ray_address, config.verbose
        spec = CalibrationJob.model_validate(document, by_name=False).spec
    except ValueError as error:
        problem = explain(error, CalibrationJob) if isinstance(error, ValidationError) else error
        raise StageError(Cause.INVALID_SPEC, f"{path}: {problem}") from error

    refuse_credentials(spec)
    return LoadedJob(with_absolute_paths(spec, path.absolute().parent), ray_address, verbose)


def convert(path: Path) -> str:
    """Returns an AngelSlim config as the text of a job file."""
    if not angelslim.is_config(_choose(path, None)):
        raise StageError(Cause.INVALID_SPEC, f"{path} is not {angelslim.DESCRIPTION}")
    job = load_job(path)
    if job.ray_address:
        progress.warn("a job holds no ray_address: pass --ray-address to `quantcal run`")
    if job.verbose:
        progress.warn("a job holds no verbose: pass --verbose to `quantcal run`")
    name = re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[:63].strip("-") or "angelslim"
    fields = job.spec.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    return yaml.safe_dump({**_HEADER, "metadata": {"name": name}, "spec": fields}, sort_keys=False)


def _choose(path: Path, name: str | None) -> Any:
    """Returns the job's document, from a file that may also hold other jobs and resources."""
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
