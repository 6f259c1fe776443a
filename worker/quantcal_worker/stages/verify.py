"""Measures the checkpoint against its source, writes the report, and publishes it if it passes."""

from quantcal_api.outcome import Cause, ExitCode
from quantcal_api.spec import Spec
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.checkpoint.publishing import ModelFolder
from quantcal_worker.checkpoint.scales import Scales
from quantcal_worker.errors import StageError
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.planner import open_planned_source
from quantcal_worker.report.assemble import assemble_verified, store
from quantcal_worker.source.model import INDEX
from quantcal_worker.verification import staging
from quantcal_worker.verification.audit import audit
from quantcal_worker.verification.engines import Engines
from quantcal_worker.verification.findings import Findings, examine
from quantcal_worker.verification.records import Records
from quantcal_worker.verification.task import Task


def verify(spec: Spec, ray_address: str | None = None, wait_for_nodes: int = 0) -> None:
    if not (spec.quantization and spec.verifies):
        raise StageError(Cause.INVALID_SPEC, "the job has no checkpoint, or turns verification off")
    workspace = Workspace(spec)
    plan = workspace.load_plan()
    source = open_planned_source(spec, plan)
    blueprint = Blueprint.draw(spec, spec.quantization, source, plan.coverage)
    model = ModelFolder(workspace.model, blueprint.claim(plan.fingerprint))
    workspace.model.check_held(model.claim)
    if INDEX not in workspace.model.folder.files():
        raise StageError(
            Cause.STAGE_OUT_OF_ORDER, "there is no checkpoint: run `quantcal quantize`"
        )

    records = Records.open(spec, plan, blueprint)
    try:
        scales = audit(blueprint, workspace.model.folder, Scales.load(workspace.statistics(plan)))
        with Engines(blueprint.recipe, ray_address, wait_for_nodes) as engines:
            findings = examine(Task(spec, plan, scales, "source"), records, engines.run)
    except StageError as error:
        if error.cause.exit_code is not ExitCode.REJECTED:
            raise
        findings = Findings([error.failure])
    finally:
        staging.unstage(records.checkpoint)

    workspace.model.check_held(model.claim)
    if Records.open(spec, plan, blueprint).checkpoint != records.checkpoint:
        raise StageError(Cause.STORAGE_FAULT, "the checkpoint changed while it was being verified")
    if findings.failures and spec.output.overwrite:
        model.withdraw()
    published = not findings.failures or model.is_published
    # First, so that whoever finds a config.json also finds the report that allowed it.
    store(spec, assemble_verified(spec, plan, blueprint, findings, published=published))
    if findings.failures:
        message = "; ".join(failure.message for failure in findings.failures)
        raise StageError(findings.failures[0].cause, message)
    model.publish(blueprint.config)
