"""The operator's policy: from a job and its children as they are, to actions and a status.

Nothing here does I/O or remembers anything, so a pass may be repeated, or cut short at any point.
"""

from dataclasses import dataclass, replace
from typing import Final, Literal, NamedTuple

from quantcal_api.locations import calibration_uri, model_uri
from quantcal_api.outcome import Cause, PlanSummary
from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_api.status import Outputs, Phase, Reason, Stage, Status
from quantcal_operator.children.identity import Manifest
from quantcal_operator.children.pod import Blueprint
from quantcal_operator.children.ray_cluster import RAY_ROLES, ray_cluster
from quantcal_operator.children.stage_job import ROLES, stage_job
from quantcal_operator.diagnosis import Why, why_active, why_failed, why_held_up
from quantcal_operator.observed import Observed, Pod, StageJob
from quantcal_operator.report import report

RECHECK_SECONDS: Final = 15.0
"""For what no watch announces, such as a quota that was raised."""

_PHASES: Final = {
    Stage.PREPARE: Phase.PREPARING,
    Stage.CALIBRATE: Phase.CALIBRATING,
    Stage.MERGE: Phase.MERGING,
    Stage.QUANTIZE: Phase.QUANTIZING,
}


@dataclass(frozen=True)
class Create:
    manifest: Manifest


@dataclass(frozen=True)
class Delete:
    kind: Literal["Job", "RayCluster"]
    name: str


Action = Create | Delete


class Decision(NamedTuple):
    actions: list[Action]
    status: Status
    recheck_seconds: float | None
    """When to look again even if nothing is heard. None once the job is at rest."""


class _Step(NamedTuple):
    phase: Phase
    why: Why
    action: Action | None = None


def reconcile(seen: Observed, spec: Spec, default_image: str) -> Decision:
    if ended := _ending(seen.status):
        return _decide(seen, ended)
    seen = replace(seen, status=_with_completed_stages(seen, spec))
    blueprint = Blueprint(seen.owner, spec, default_image, seen.status.plan)
    return _decide(seen, _next_step(seen, blueprint), _seconds_left(seen, spec))


def reject(seen: Observed, problem: str) -> Decision:
    """For a spec that the API server admitted and the models refuse."""
    invalid = _Step(Phase.FAILED, Why(Cause.INVALID_SPEC, problem))
    return _decide(seen, _ending(seen.status) or invalid)


def _ending(status: Status) -> _Step | None:
    if status.phase.is_final and status.ready:
        return _Step(status.phase, Why(status.ready.reason, status.ready.message))
    return None


def _decide(seen: Observed, step: _Step, seconds_left: float | None = None) -> Decision:
    at_rest = step.phase.is_final or step.phase is Phase.SUSPENDED
    actions: list[Action] = []
    if seen.cluster and step.phase not in (Phase.PROVISIONING, Phase.CALIBRATING):
        actions.append(Delete("RayCluster", seen.cluster.name))
    if at_rest:
        # Jobs that have ended hold nothing, and are kept for their logs.
        actions += [Delete("Job", job.name) for job in seen.jobs.values() if job.is_active]
    # Last, so that the GPUs are given back before the next stage starts.
    if step.action:
        actions.append(step.action)

    status = report(seen.status, step.phase, step.why, seen.generation, seen.now)
    recheck = None if at_rest else min(RECHECK_SECONDS, seconds_left or RECHECK_SECONDS)
    return Decision(actions, status, recheck)


def _with_completed_stages(seen: Observed, spec: Spec) -> Status:
    plan = seen.status.plan or _plan_left_by(seen.pods_of(Role.PREPARE))
    completed = [
        stage
        for stage in _stages(spec)
        if stage in seen.status.completed_stages
        or ((job := _job(seen, stage)) and job.complete and plan)
    ]
    if completed == [Stage.PREPARE] and plan and plan.calibrated:
        completed.append(Stage.CALIBRATE)
    outputs = None
    if Stage.MERGE in completed:
        checkpoint = model_uri(spec.output) if Stage.QUANTIZE in completed else None
        outputs = Outputs(calibration=calibration_uri(spec.output), model=checkpoint)
    return seen.status.model_copy(
        update={"completed_stages": completed, "plan": plan, "outputs": outputs}
    )


def _next_step(seen: Observed, blueprint: Blueprint) -> _Step:
    spec = blueprint.spec
    stage = next((each for each in _stages(spec) if each not in seen.status.completed_stages), None)
    if stage is None:
        return _Step(Phase.SUCCEEDED, Why(Reason.SUCCEEDED, "Every stage has finished"))
    job = _job(seen, stage)
    if job and job.failure is not None:
        return _Step(Phase.FAILED, why_failed(job, seen.pods_of(ROLES[stage])))
    if spec.suspend:
        return _Step(Phase.SUSPENDED, Why(Reason.SUSPENDED, "Set spec.suspend to false to go on"))

    step = _calibrate(seen, blueprint) if stage is Stage.CALIBRATE else _run(seen, blueprint, stage)
    if _seconds_left(seen, spec) == 0:
        limit = f"activeDeadlineSeconds ({spec.active_deadline_seconds})"
        message = f"{limit} ran out in phase {step.phase}. {step.why.message}"
        return _Step(Phase.FAILED, Why(Reason.DEADLINE_EXCEEDED, message))
    return step


def _calibrate(seen: Observed, blueprint: Blueprint) -> _Step:
    ray_pods = seen.pods_of(*RAY_ROLES)
    if seen.cluster is None:
        return _create(Phase.PROVISIONING, ray_cluster(blueprint), ray_pods)

    trouble = why_held_up(ray_pods)
    if seen.cluster.refusal is not None:
        trouble = Why(Reason.CREATION_REFUSED, seen.cluster.refusal)
    if not seen.cluster.provisioned and _job(seen, Stage.CALIBRATE) is None:
        waiting = Why(Reason.STARTING, f"Waiting for the pods of RayCluster {seen.cluster.name}")
        return _Step(Phase.PROVISIONING, trouble or waiting)
    step = _run(seen, blueprint, Stage.CALIBRATE)
    return step._replace(why=trouble or step.why)


def _run(seen: Observed, blueprint: Blueprint, stage: Stage) -> _Step:
    job, pods = _job(seen, stage), seen.pods_of(ROLES[stage])
    if job is None:
        return _create(_PHASES[stage], stage_job(blueprint, stage), pods)
    if job.complete:
        return _recover_plan(job, pods)
    return _Step(_PHASES[stage], why_held_up(pods) or why_active(job, pods))


def _create(phase: Phase, child: Manifest, leftovers: list[Pod]) -> _Step:
    # The pods of a deleted child would be mistaken for the new one's, by KubeRay and by us.
    if leftovers:
        return _Step(phase, Why(Reason.STARTING, f"Waiting for pod {leftovers[0].name} to go"))
    message = f"Waiting for the pods of {child['kind']} {child['metadata']['name']}"
    return _Step(phase, Why(Reason.STARTING, message), Create(child))


def _recover_plan(prepare: StageJob, pods: list[Pod]) -> _Step:
    """`prepare` has succeeded, and yet there is no plan to be read."""
    if any(pod.phase == "Succeeded" for pod in pods):
        message = f"Job {prepare.name} left no plan: use a worker image of the operator's version"
        return _Step(Phase.FAILED, Why(Reason.POD_FAILED, message))
    message = f"The pod of Job {prepare.name} went before its plan was read"
    return _Step(Phase.PREPARING, Why(Reason.RETRYING, message), Delete("Job", prepare.name))


def _stages(spec: Spec) -> list[Stage]:
    return [stage for stage in Stage if stage is not Stage.QUANTIZE or spec.quantization]


def _job(seen: Observed, stage: Stage) -> StageJob | None:
    return seen.jobs.get(seen.owner.child_name(stage))


def _plan_left_by(pods: list[Pod]) -> PlanSummary | None:
    outcomes = (pod.exit.outcome for pod in pods if pod.exit and pod.exit.outcome)
    return next((outcome.plan for outcome in outcomes if outcome.plan), None)


def _seconds_left(seen: Observed, spec: Spec) -> float | None:
    if spec.active_deadline_seconds is None:
        return None
    elapsed = seen.now - (seen.status.start_time or seen.now)
    return max(0.0, spec.active_deadline_seconds - elapsed.total_seconds())
