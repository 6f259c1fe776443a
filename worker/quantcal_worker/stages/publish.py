"""Publishes the outputs of a job that has succeeded. The job's last stage calls this."""

from functools import partial

from quantcal_worker.checkpoint.model_folder import ModelFolder
from quantcal_worker.report.card import render_card
from quantcal_worker.report.contents import Report
from quantcal_worker.report.files import write_report
from quantcal_worker.workspace.context import JobContext


def publish(job: JobContext, report: Report, model: ModelFolder | None = None) -> None:
    """Writes the report first, so that no config.json is ever there without its report."""
    plan, workspace = job.plan, job.workspace
    write_report(workspace.report_folder(plan), report)
    # A loader takes a folder with a config.json for a model, so that file always arrives last.
    # A replacement gets it in staging, and the switch moves it in after the rest.
    if model and model.is_staged:
        model.publish(partial(render_card, job, report))
    workspace.switch(plan)
    if model and not model.is_staged:
        model.publish(partial(render_card, job, report))
    workspace.close(plan)
