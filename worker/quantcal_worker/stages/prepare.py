"""Refuses what cannot work, claims the output, and stores the plan. No GPU is held yet."""

from dataclasses import dataclass

from quantcal_api.outcome import PlanSummary
from quantcal_api.spec import Spec
from quantcal_worker import progress
from quantcal_worker.checkpoint.blueprint import Blueprint
from quantcal_worker.engine import environment
from quantcal_worker.output.destination import Claim, Destination
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.planning.plan import Plan
from quantcal_worker.planning.planner import make_plan
from quantcal_worker.planning.tokens import TokenIds
from quantcal_worker.source.model import SourceModel
from quantcal_worker.source.origin import FolderOrigin


@dataclass(frozen=True)
class CheckedJob:
    plan: Plan
    samples: list[TokenIds]
    source: SourceModel
    claims: list[tuple[Destination, Claim]]


def check(spec: Spec) -> CheckedJob:
    """All of `prepare` but the writing."""
    source, workspace = SourceModel(spec.model, spec.storage), Workspace(spec)
    if isinstance(source.origin, FolderOrigin):
        workspace.check_outside(source.origin.folder)
    blueprint = spec.quantization and Blueprint.draw(spec, spec.quantization, source)
    for rule in blueprint.layout.idle_rules if blueprint else ():
        progress.warn(f"quantization.ignore: {rule} matches no linear module")

    device = environment.resolve_device(spec.engine.device)
    environment.configure(device)  # Checking engine.args may import vLLM.
    plan, samples = make_plan(spec, source, device, blueprint.needed_sites if blueprint else [])

    claims = [(workspace.calibration, workspace.calibration_claim(plan))]
    if blueprint:
        claims.append((workspace.model, blueprint.claim(plan.fingerprint)))
    if not spec.output.overwrite:
        for destination, claim in claims:
            destination.check_free(claim)
    return CheckedJob(plan, samples, source, claims)


def prepare(spec: Spec) -> Plan:
    job = check(spec)
    if job.source.shared_cache:
        progress.say(f"Filling the model cache with {job.plan.model_bytes / 1e9:.1f} GB")
        job.source.fetch(weights=not spec.engine.dummy_weights)
    for destination, claim in job.claims:
        destination.take(claim, overwrite=spec.output.overwrite)
    Workspace(spec).work(job.plan.fingerprint).write_plan(job.plan, job.samples)
    summary = job.plan.summary
    progress.say(
        f"Planned {summary.samples:,} samples, {summary.tokens:,} tokens, {summary.units:,} units"
    )
    return job.plan


def summarize(spec: Spec, plan: Plan) -> PlanSummary:
    return plan.summary.changed(calibrated=not Workspace(spec).uncalibrated(plan))
