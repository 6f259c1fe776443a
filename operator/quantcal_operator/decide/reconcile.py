"""The one function that decides: the job's course, what to create and delete, and its status."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from quantcal_api.outcome import Cause
from quantcal_api.pods import Role
from quantcal_api.shape import ENGINE_ROLES, RAY_ROLES
from quantcal_api.spec import Spec
from quantcal_api.status import JobFailure, Phase, Reason, Status
from quantcal_operator.children.identity import ATTEMPT_LABEL, ROLE_LABEL, Manifest
from quantcal_operator.decide import ledger, limits
from quantcal_operator.decide.course import Course, failed, set_course
from quantcal_operator.decide.diagnosis import Why
from quantcal_operator.decide.installation import Installation
from quantcal_operator.decide.report import PROGRESS_SECONDS, report, with_figures
from quantcal_operator.decide.verdict import Going
from quantcal_operator.observed import Observed
from quantcal_operator.observed.workloads import Workload

_UNANNOUNCED: Final = (Reason.STARTING, Reason.CREATION_REFUSED)
"""No watch tells when these end, for instance because a quota was raised."""
_POLL_SECONDS: Final = 15
_RESYNC_SECONDS: Final = 120
"""In case an event is lost."""


class Decision(NamedTuple):
    """To be carried out in this order.

    Children are named after their attempt, so one that was created and not recorded is found by
    the next pass. One that was deleted first would take with it the evidence for the status.
    """

    create: tuple[Manifest, ...]
    status: Status
    delete: tuple[Workload, ...]
    recheck_seconds: float | None
    """When to look again even if nothing is heard. None once nothing more can be due."""


def reconcile(seen: Observed, spec: Spec, installation: Installation) -> Decision:
    status, going = set_course(seen, spec, installation)
    decision = _decision(seen, Course(status, _once_the_way_is_clear(seen, going)))
    status = decision.status

    due = list(limits.deadlines(status, spec).values()) if status.phase.is_active else []
    if status.retry:
        due.append(status.retry.time)
    if status.completion_time and seen.jobs:
        cleanup = status.completion_time + timedelta(seconds=spec.cleanup_after_seconds)
        if cleanup <= seen.now:
            return decision._replace(delete=_not_yet_deleted(*seen.workloads))
        due.append(cleanup)
    return decision._replace(recheck_seconds=_soonest(decision.recheck_seconds, due, seen.now))


def reject(seen: Observed, problem: str) -> Decision:
    """For a spec that the API server admitted and the models refuse."""
    status = seen.status
    if status.phase is Phase.SUCCEEDED and status.ready:
        success = Going(status.phase, Why(status.ready.reason, status.ready.message))
        return _decision(seen, Course(status, success))
    # The hash of any valid settings differs from this one, so mending them revives the job.
    failure = JobFailure(cause=Cause.INVALID_SPEC, message=problem, pod_settings="invalid")
    return _decision(seen, failed(status, status.failure or failure))


def _decision(seen: Observed, course: Course) -> Decision:
    status, going = course
    attempt = ledger.running_attempt(status)
    # Jobs that have ended hold nothing, and are kept for their logs.
    strays = (child for child in seen.active_workloads if child.attempt != attempt)
    status = report(status, going.phase, going.why, seen.generation, seen.now)
    delete = _not_yet_deleted(*strays, *going.delete)
    return Decision(going.create, with_figures(status, seen), delete, _poll_seconds(going))


def _once_the_way_is_clear(seen: Observed, going: Going) -> Going:
    """The GPUs are given back before anything else is asked for, and never held twice."""
    if not going.create:
        return going
    child = going.create[-1]
    attempt = child["metadata"]["labels"][ATTEMPT_LABEL]
    in_the_way = [f"RayCluster {each.name}" for each in seen.clusters if each.attempt != attempt]
    roles = _roles_in(child)
    # Those of a deleted child of the same name would be mistaken for the new one's.
    pods = seen.of_attempt(attempt).pods_of(*roles)
    if any(role in ENGINE_ROLES for role in roles):
        pods += [pod for pod in seen.pods_of(*RAY_ROLES) if pod.is_live]
    # A pod that outstays its grace period is on a dead node, and may never go.
    in_the_way += [f"pod {pod.name}" for pod in pods if (pod.gone_by or seen.now) >= seen.now]
    if not in_the_way:
        return going
    return replace(going, why=Why(Reason.STARTING, f"Waiting for {in_the_way[0]} to go"), create=())


def _roles_in(child: Manifest) -> tuple[Role, ...]:
    if child["kind"] == "RayCluster":
        return RAY_ROLES
    return (Role(child["spec"]["template"]["metadata"]["labels"][ROLE_LABEL]),)


def _not_yet_deleted(*children: Workload) -> tuple[Workload, ...]:
    return tuple(child for child in children if not child.deleted)


def _poll_seconds(going: Going) -> float | None:
    if not going.phase.is_active:
        return None
    if going.phase is Phase.CALIBRATING:
        return PROGRESS_SECONDS
    return _POLL_SECONDS if going.why.reason in _UNANNOUNCED else _RESYNC_SECONDS


def _soonest(seconds: float | None, times: list[datetime], now: datetime) -> float | None:
    waits = [(time - now).total_seconds() for time in times]
    return min(waits if seconds is None else [seconds, *waits], default=None)
