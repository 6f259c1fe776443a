"""Measures the checkpoint against its source, writes the report, and publishes it if it passes."""

from quantcal_api.outcome import Cause
from quantcal_api.spec import Spec
from quantcal_worker.checkpoint.publishing import ModelFolder
from quantcal_worker.errors import StageError
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.report.assemble import assemble_verified
from quantcal_worker.report.files import write_report
from quantcal_worker.verification.engines import Engines
from quantcal_worker.verification.findings import examine


def verify(spec: Spec, ray_address: str | None = None, wait_for_nodes: int = 0) -> None:
    if not spec.verifies:
        raise StageError(Cause.INVALID_SPEC, "the job has no checkpoint, or turns verification off")
    plan = Workspace(spec).load_plan()
    model = ModelFolder.open(spec, plan)
    # Lost tensors are the audit's to report.
    if unwritten := [name for name in model.unwritten if not name.endswith(".safetensors")]:
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER,
            f"{model.destination.folder.uri} has no {unwritten[0]}: run `quantcal quantize`",
        )
    if spec.output.overwrite and model.has_another_config:
        model.withdraw()

    with Engines(model.blueprint.recipe, ray_address, wait_for_nodes) as engines:
        findings = examine(spec, plan, model, engines.run)

    model.destination.check_held(model.claim)
    if findings.is_damning and spec.output.overwrite:
        model.withdraw()
    published = not findings.failures or model.is_published
    # First, so that whoever finds a config.json also finds the report that allowed it.
    report = assemble_verified(spec, plan, model.blueprint, findings, published=published)
    write_report(spec, report)
    if findings.failures:
        message = "; ".join(failure.message for failure in findings.failures)
        raise StageError(findings.failures[0].cause, message)
    model.publish()
