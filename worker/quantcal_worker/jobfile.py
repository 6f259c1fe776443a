"""Reads a job file into a spec whose local paths are absolute."""

import os
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import ValidationError

from quantcal_api.base import ApiModel, explain
from quantcal_api.job import CalibrationJob
from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.errors import StageError

Section = TypeVar("Section", bound=ApiModel)


def load_spec(path: Path) -> Spec:
    try:
        job = CalibrationJob.model_validate(yaml.safe_load(path.read_bytes()), by_name=False)
    except OSError as error:
        raise StageError(Cause.INVALID_SPEC, f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        problem = " ".join(str(error).split())
        raise StageError(Cause.INVALID_SPEC, f"{path} is not valid YAML: {problem}") from error
    except ValidationError as error:
        raise StageError(Cause.INVALID_SPEC, f"{path}: {explain(error)}") from error

    spec, base = job.spec, path.absolute().parent
    return spec.changed(
        model=_anchored(spec.model, base, "uri"),
        dataset=_anchored(spec.dataset, base, "uri"),
        output=_anchored(spec.output, base, "uri", "calibration_uri", "model_uri"),
    )


def _anchored(section: Section, base: Path, *fields: str) -> Section:
    paths = {
        field: os.path.realpath(base / Path(uri).expanduser())
        for field in fields
        if (uri := getattr(section, field)) and "://" not in uri
    }
    return section.changed(**paths)
