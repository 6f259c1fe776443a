"""Lists the commands. Each imports its stage only when it runs, so that --help is quick."""

from collections.abc import Callable
from typing import Annotated

import typer

from quantcal_api.locations import REPORT_PAGE
from quantcal_api.outcome import Outcome
from quantcal_api.spec import Spec
from quantcal_worker.cli import jobfile, options
from quantcal_worker.cli.exit import exits, show
from quantcal_worker.common.versions import version

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's boxed help shows each flag as if it took a value.
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"quantcal {version('quantcal')}")
        raise typer.Exit


@app.callback()
def quantcal(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Calibrate and quantize language models."""


@app.command()
@exits
def run(
    job: options.JobFile,
    name: options.Name = None,
    overwrite: options.Overwrite = False,
    ray_address: options.RayAddress = None,
    verbose: options.Verbose = False,
) -> Outcome:
    """Run every stage from this machine."""
    spec, address = options.load(
        job, name, overwrite=overwrite, ray_address=ray_address, verbose=verbose
    )
    from quantcal_worker.stages.pipeline import run

    return _run_and_report(spec, lambda: run(spec, address))


@app.command()
@exits
def plan(
    job: options.JobFile,
    name: options.Name = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Check a job and show what it needs. No engine starts, and the output stays as it is."""
    spec, _ = options.load(job, name, overwrite=overwrite)
    from quantcal_worker.cli.dry_run import describe, dry_run

    result = dry_run(spec)
    show(result.model_dump_json(exclude_none=True) if as_json else describe(result))


@app.command()
@exits
def convert(config: options.AngelSlimFile) -> None:
    """Print an AngelSlim config as a CalibrationJob."""
    show(jobfile.convert(config).rstrip())


@app.command()
@exits
def prepare(
    job: options.JobFile,
    name: options.Name = None,
    overwrite: options.Overwrite = False,
    outcome_file: options.OutcomeFile = None,
) -> Outcome:
    """Check the job, lock its output and store its plan."""
    spec, _ = options.load(job, name, overwrite=overwrite)
    from quantcal_worker.stages.check import summarize
    from quantcal_worker.stages.prepare import prepare

    return Outcome(plan=summarize(prepare(spec)))


@app.command()
@exits
def calibrate(
    job: options.JobFile,
    name: options.Name = None,
    ray_address: options.RayAddress = None,
    wait_for_nodes: options.WaitForNodes = 0,
    progress_port: options.ProgressPort = None,
    verbose: options.Verbose = False,
    outcome_file: options.OutcomeFile = None,
) -> None:
    """Run the planned units that have no result yet."""
    spec, address = options.load(job, name, verbose=verbose)
    from quantcal_worker.stages.calibrate import calibrate

    calibrate(spec, ray_address or address, wait_for_nodes, progress_port)


@app.command()
@exits
def merge(
    job: options.JobFile, name: options.Name = None, outcome_file: options.OutcomeFile = None
) -> None:
    """Merge the units' results into the JSON artifacts."""
    spec, _ = options.load(job, name)
    from quantcal_worker.stages.merge import merge

    merge(spec)


@app.command()
@exits
def search(
    job: options.JobFile,
    name: options.Name = None,
    ray_address: options.RayAddress = None,
    wait_for_nodes: options.WaitForNodes = 0,
    verbose: options.Verbose = False,
    outcome_file: options.OutcomeFile = None,
) -> None:
    """Choose each module's scheme, if the job has quantization.search."""
    spec, address = options.load(job, name, verbose=verbose)
    from quantcal_worker.stages.search import search

    search(spec, ray_address or address, wait_for_nodes)


@app.command()
@exits
def quantize(
    job: options.JobFile,
    name: options.Name = None,
    index: options.WriterIndex = None,
    outcome_file: options.OutcomeFile = None,
) -> None:
    """Write the checkpoint."""
    spec, _ = options.load(job, name)
    from quantcal_worker.stages.quantize import quantize

    quantize(spec, index)


@app.command()
@exits
def verify(
    job: options.JobFile,
    name: options.Name = None,
    ray_address: options.RayAddress = None,
    wait_for_nodes: options.WaitForNodes = 0,
    verbose: options.Verbose = False,
    outcome_file: options.OutcomeFile = None,
) -> Outcome:
    """Measure the checkpoint in vLLM, and publish it if it passes."""
    spec, address = options.load(job, name, verbose=verbose)
    from quantcal_worker.stages.verify import verify

    return _run_and_report(spec, lambda: verify(spec, ray_address or address, wait_for_nodes))


def _run_and_report(spec: Spec, stages: Callable[[], None]) -> Outcome:
    """Runs stages and prints their report's summary, which a rejected checkpoint has too."""
    from quantcal_worker.report.files import read_report
    from quantcal_worker.report.summary import summarize
    from quantcal_worker.stages.verify import RejectedError
    from quantcal_worker.workspace.workspace import Workspace

    workspace, failure = Workspace(spec), None
    try:
        stages()
        folder = workspace.root
    except RejectedError as error:
        folder, failure = workspace.report_folder(workspace.load_plan()), error.failure
    report = read_report(folder)
    show(summarize(report, f"{folder.uri}/{REPORT_PAGE}"))
    return Outcome(failure=failure, accuracy=report.accuracy)
