"""Writes report.json and report.html at the root of a job's output, and reads the first back."""

import json

from quantcal_api.locations import REPORT_DATA, REPORT_PAGE
from quantcal_worker.report import page
from quantcal_worker.report.contents import Report
from quantcal_worker.storage import Folder


def write_report(folder: Folder, report: Report) -> None:
    folder.write(REPORT_PAGE, page.render(report).encode(errors="replace"))
    document = json.dumps(report.model_dump(mode="json"), allow_nan=False)
    folder.write(REPORT_DATA, f"{document}\n".encode())


def read_report(folder: Folder) -> Report:
    return Report.model_validate_json(folder.read(REPORT_DATA))
