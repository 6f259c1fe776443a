"""Decides a job's next status, and which of its resources to create, patch and delete."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from quantcal_api.outcome import Cause
from quantcal_api.pod_resources import ENGINE_ROLES, RAY_ROLES
from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_api.stages import Phase
from quantcal_api.status import JobFailure, Reason, Status
from quantcal_operator.common.labels import ATTEMPT_LABEL, ROLE_LABEL
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.decide import attempts, failure_policy, gpu_release
from quantcal_operator.decide.attempt_state import DesiredState
from quantcal_operator.decide.conditions import PROGRESS_SECONDS, with_conditions, with_figures
from quantcal_operator.decide.diagnosis import Diagnosis
from quantcal_operator.decide.installation import Installation
from quantcal_operator.decide.state_machine import Transition, advance, failed
from quantcal_operator.observed.state import Deletable, Observed

_POLLED_REASONS: Final = (Reason.STARTING, Reason.CREATION_REFUSED)
"""The waits whose end no watch reports, for instance when a quota is raised."""
_POLL_SECONDS: Final = 15
_RESYNC_SECONDS: Final = 120
"""The longest that an active job goes without a reconcile, in case a watch event is lost."""


class Decision(NamedTuple):
    """What the reconciler must do, in the order of these fields.

    Resources are named after their attempt, so the next reconcile finds one that was created and
    not recorded. Deletions come last, because they remove the evidence for the status.
    """

    create: tuple[Manifest, ...]
    patch: tuple[gpu_release.Patch, ...]
    status: Status
    delete: tuple[Deletable, ...]
    requeue_after: float | None
    """The seconds until the job is reconciled even if nothing changes, or None for never."""


def decide(observed: Observed, spec: Spec, installation: Installation) -> Decision:
    status, desired = advance(observed, spec, installation)
    decision = _decision(observed, Transition(status, _unless_blocked(observed, desired)))
    status = decision.status

    due = list(failure_policy.deadlines(status, spec).values()) if status.phase.is_active else []
    if status.retry:
        due.append(status.retry.time)
    if status.completion_time and (observed.jobs or observed.kept_pods):
        cleanup = status.completion_time + timedelta(seconds=spec.cleanup_after_seconds)
        if cleanup <= observed.now:
            finished = _not_yet_deleted(*observed.workloads, *observed.kept_pods)
            return decision._replace(delete=finished)
        due.append(cleanup)
    return decision._replace(requeue_after=_soonest(decision.requeue_after, due, observed.now))


def decide_invalid(observed: Observed, problem: str) -> Decision:
    """Decides for a job whose spec the API server admitted and the API's models refuse."""
    status = observed.status
    if status.phase is Phase.SUCCEEDED and status.ready:
        success = DesiredState(status.phase, Diagnosis(status.ready.reason, status.ready.message))
        return _decision(observed, Transition(status, success))
    # The hash of any valid settings differs from this one, so mending them revives the job.
    failure = JobFailure(cause=Cause.INVALID_SPEC, message=problem, pod_settings="invalid")
    return _decision(observed, failed(status, status.failure or failure))


def _decision(observed: Observed, transition: Transition) -> Decision:
    status, desired = transition
    attempt = attempts.running_attempt(status)
    # Jobs that have ended hold nothing, and are kept for their logs.
    strays = (resource for resource in observed.active_workloads if resource.attempt != attempt)
    status = with_conditions(
        status, desired.phase, desired.diagnosis, observed.generation, observed.now
    )
    delete = _not_yet_deleted(*strays, *desired.delete)
    delete += tuple(
        pod for pod in gpu_release.abandoned_pods(observed, delete) if pod not in delete
    )
    patch = gpu_release.patches(observed, attempt, delete)
    return Decision(
        desired.create, patch, with_figures(status, observed), delete, _poll_seconds(desired)
    )


def _unless_blocked(observed: Observed, desired: DesiredState) -> DesiredState:
    """Puts off creating a resource until earlier ones have gone, so no GPU is held twice."""
    if not (desired.create and (blockers := _blockers(observed, desired.create[-1]))):
        return desired
    waiting = Diagnosis(Reason.STARTING, f"Waiting for {blockers[0]} to go")
    return replace(desired, diagnosis=waiting, create=())


def _blockers(observed: Observed, resource: Manifest) -> list[str]:
    attempt, roles = resource["metadata"]["labels"][ATTEMPT_LABEL], _roles_in(resource)
    # A deleted cluster waits for its pods, for ever if their node is dead. They are checked below.
    clusters = [each for each in observed.clusters if each.attempt != attempt and not each.deleted]
    # The pods of a deleted resource of the same name would be mistaken for the new one's.
    pods = observed.of_attempt(attempt).pods_of(*roles)
    if any(role in ENGINE_ROLES for role in roles):
        pods += [pod for pod in observed.pods_of(*RAY_ROLES) if pod.is_live]
    # A pod that outstays its grace period is on a dead node, and may never go.
    pods = [pod for pod in pods if pod.gone_by is None or pod.gone_by >= observed.now]
    return [f"RayCluster {each.name}" for each in clusters] + [f"pod {pod.name}" for pod in pods]


def _roles_in(resource: Manifest) -> tuple[Role, ...]:
    if resource["kind"] != "Job":
        return RAY_ROLES
    return (Role(resource["spec"]["template"]["metadata"]["labels"][ROLE_LABEL]),)


def _not_yet_deleted(*resources: Deletable) -> tuple[Deletable, ...]:
    return tuple(resource for resource in resources if not resource.deleted)


def _poll_seconds(desired: DesiredState) -> float | None:
    if not desired.phase.is_active:
        return None
    if desired.phase is Phase.CALIBRATING:
        return PROGRESS_SECONDS
    return _POLL_SECONDS if desired.diagnosis.reason in _POLLED_REASONS else _RESYNC_SECONDS


def _soonest(seconds: float | None, times: list[datetime], now: datetime) -> float | None:
    waits = [(time - now).total_seconds() for time in times]
    return min(waits if seconds is None else [seconds, *waits], default=None)
