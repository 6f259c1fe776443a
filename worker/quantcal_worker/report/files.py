"""report.json and report.html, at the root of a job's output."""

import json

from quantcal_api.locations import REPORT_DATA, REPORT_PAGE
from quantcal_api.spec import Spec
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.report import page
from quantcal_worker.report.contents import Report


def write_report(spec: Spec, report: Report) -> None:
    folder = Workspace(spec).root
    folder.write(REPORT_PAGE, page.render(report).encode(errors="replace"))
    document = json.dumps(report.model_dump(mode="json"), allow_nan=False)
    folder.write(REPORT_DATA, f"{document}\n".encode())


def read_report(spec: Spec) -> Report:
    return Report.model_validate_json(Workspace(spec).root.read(REPORT_DATA))
