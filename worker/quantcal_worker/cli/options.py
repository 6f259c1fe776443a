"""Declares the commands' arguments, and loads a job file with those arguments applied to it."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantcal_api.locations import NO_TELEMETRY
from quantcal_api.spec import Spec
from quantcal_worker.cli.jobfile import load_job
from quantcal_worker.distributed.cluster import host_and_port

JobFile = Annotated[Path, Argument(help="A CalibrationJob, or an AngelSlim config.")]
AngelSlimFile = Annotated[Path, Argument(help="AngelSlim's flat YAML.")]
Name = Annotated[str | None, Option(help="The job's name, if the file holds several.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace another job's results.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
RayAddress = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Run vLLM on this Ray cluster.")
]
WaitForNodes = Annotated[
    int, Option(min=0, metavar="SECONDS", help="Wait for missing or lost Ray nodes.")
]
ProgressPort = Annotated[
    int | None, Option(min=1, max=65535, metavar="PORT", help="Serve progress here, over HTTP.")
]
WriterIndex = Annotated[
    int | None, Option(min=0, envvar="JOB_COMPLETION_INDEX", help="Write only this writer's files.")
]
Verbose = Annotated[bool, Option("--verbose", help="Show vLLM's log.")]
OutcomeFile = Annotated[Path | None, Option(help="Write how the stage ended here, as JSON.")]


def load(
    job: Path,
    name: str | None,
    *,
    overwrite: bool = False,
    ray_address: str | None = None,
    verbose: bool = False,
) -> tuple[Spec, str | None]:
    """Returns the spec and the Ray address, and sets what libraries read as they are imported."""
    os.environ.update(NO_TELEMETRY)
    loaded = load_job(job, name)
    spec, ray_address = loaded.spec, ray_address or loaded.ray_address
    if verbose or loaded.verbose:
        os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
    if overwrite:
        spec = spec.replace(output=spec.output.replace(overwrite=True))
    if ray_address:
        host_and_port(ray_address)  # A bad address must fail before `prepare` overwrites anything.
        # This machine's hardware says nothing about a cluster's.
        if spec.engine.device == "auto":
            spec = spec.replace(engine=spec.engine.replace(device="cuda"))
    return spec, ray_address
