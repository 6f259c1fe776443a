"""Finds why a job waits or has failed, from what its pods and its workloads report."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantcal_api.locations import CLAIMS_DIR
from quantcal_api.outcome import Cause
from quantcal_api.status import Reason
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.workloads import RayCluster, Workload

# Each refused pod has another generated name, and a changed message costs a status write.
_REFUSED_POD = re.compile(r'([Pp]ods?) "[^"]+"')
_CLAIM_ADVICE = (
    "For a claim that others use too, put a group that has access to it in "
    "spec.pods.securityContext.supplementalGroups. For a new volume that belongs to root, set "
    "spec.pods.securityContext.fsGroup: 1000, which gives every file on it to that group"
)


class Diagnosis(NamedTuple):
    """The reason and the message of a job's conditions."""

    reason: str
    message: str


def diagnose_wait(
    workload: Workload, pods: Sequence[Pod], warnings: Mapping[str, str]
) -> Diagnosis | None:
    """Returns what keeps the pods of a Job or a RayCluster from running, if that is known."""
    live = [pod for pod in pods if pod.is_live and not pod.deleted]
    return _queued(workload, live) or _refused(workload, warnings) or _stuck(live, warnings)


def _queued(workload: Workload, pods: Sequence[Pod]) -> Diagnosis | None:
    unplaced = bool(pods) and not any(pod.placed for pod in pods)
    in_a_gang = unplaced and any(pod.in_a_gang for pod in pods)
    if not (workload.suspended or in_a_gang or any(pod.gated for pod in pods)):
        return None
    detail = next((f": {pod.unschedulable}" for pod in pods if pod.unschedulable), "")
    return Diagnosis(
        Reason.QUEUED, f"{workload.kind} {workload.name} waits for its queue to admit it{detail}"
    )


def _refused(workload: Workload, warnings: Mapping[str, str]) -> Diagnosis | None:
    refusal = workload.refusal if isinstance(workload, RayCluster) else None
    if text := refusal or warnings.get(workload.name):
        return Diagnosis(Reason.CREATION_REFUSED, _REFUSED_POD.sub(r"\1", text))
    return None


def _stuck(pods: Sequence[Pod], warnings: Mapping[str, str]) -> Diagnosis | None:
    for pod in pods:
        if pod.unschedulable is not None:
            message = f"Pod {pod.name} cannot be scheduled: {pod.unschedulable}"
            return Diagnosis(Reason.UNSCHEDULABLE, message)
    for pod in pods:
        if obstacle := pod.not_starting or warnings.get(pod.name):
            return Diagnosis(
                Reason.CONTAINER_NOT_STARTING, f"Pod {pod.name} cannot start: {obstacle}"
            )
    return None


def failed_pod(pods: Sequence[Pod]) -> Pod | None:
    """Returns the pod that failed its Job: one with a final exit code, or else the latest."""
    failed = [pod for pod in reversed(pods) if pod.phase == "Failed" and pod.crashed]
    final = [pod for pod in failed if pod.exit and pod.exit.is_final]
    return next(iter(final + failed), None)


def diagnose_pod_failure(pod: Pod) -> Diagnosis:
    if pod.exit and pod.exit.outcome and (failure := pod.exit.outcome.failure):
        on_a_claim = "pvc://" in failure.message or CLAIMS_DIR in failure.message
        if failure.cause == Cause.STORAGE_DENIED and on_a_claim:
            return Diagnosis(failure.cause, f"{failure.message}. {_CLAIM_ADVICE}")
        return Diagnosis(failure.cause, failure.message)
    if (pod.exit and pod.exit.out_of_memory) or "resource: memory" in (pod.eviction or ""):
        advice = f"raise the memory in spec.pods.{pod.role}.resources"
        return Diagnosis(Cause.OUT_OF_MEMORY, f"Pod {pod.name} was killed for its memory: {advice}")
    if pod.exit and not pod.eviction:
        message = f"Pod {pod.name} exited with code {pod.exit.code}: see its log"
        return Diagnosis(Reason.POD_FAILED, message)
    return Diagnosis(
        Reason.POD_FAILED, f"Pod {pod.name} was stopped: {pod.eviction or 'no cause given'}"
    )
