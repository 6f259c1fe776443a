"""Says why a job waits or why it failed, in the words of whoever knows."""

from collections.abc import Sequence
from typing import NamedTuple

from quantcal_api.status import Reason
from quantcal_operator.observed import Pod, StageJob


class Why(NamedTuple):
    reason: str
    message: str


def why_held_up(pods: Sequence[Pod]) -> Why | None:
    live = [pod for pod in pods if pod.phase in ("Pending", "Running")]
    for pod in live:
        if pod.unschedulable is not None:
            message = f"Pod {pod.name} cannot be scheduled: {pod.unschedulable}"
            return Why(Reason.UNSCHEDULABLE, message)
    for pod in live:
        if pod.not_starting is not None:
            message = f"Pod {pod.name} cannot start: {pod.not_starting}"
            return Why(Reason.CONTAINER_NOT_STARTING, message)
    return None


def why_active(job: StageJob, pods: Sequence[Pod]) -> Why:
    """How a Job that has not ended is getting on."""
    culprit = _culprit(pods)
    # After a final exit nothing is retried: the Job controller is about to give up.
    if culprit and not (culprit.exit and culprit.exit.is_final):
        last = _why_pod_failed(culprit)
        return Why(Reason.RETRYING, f"Job {job.name} had a fault. {last.reason}: {last.message}")
    if any(pod.phase != "Pending" for pod in pods):
        return Why(Reason.RUNNING, f"Job {job.name} is running")
    return Why(Reason.STARTING, f"Waiting for the pods of Job {job.name}")


def why_failed(job: StageJob, pods: Sequence[Pod]) -> Why:
    if culprit := _culprit(pods):
        return _why_pod_failed(culprit)
    return Why(Reason.POD_FAILED, f"Job {job.name} failed, and its pods are gone: {job.failure}")


def _culprit(pods: Sequence[Pod]) -> Pod | None:
    """A final failure, or else the latest. A pod that was deleted is not to blame."""
    failed = [pod for pod in reversed(pods) if pod.phase == "Failed" and not pod.deleted]
    final = [pod for pod in failed if pod.exit and pod.exit.is_final]
    return next(iter(final + failed), None)


def _why_pod_failed(pod: Pod) -> Why:
    if pod.exit and pod.exit.outcome and (failure := pod.exit.outcome.failure):
        return Why(failure.cause, failure.message)
    if pod.exit and pod.exit.out_of_memory:
        advice = f"raise the memory in spec.pods.{pod.role}.resources"
        return Why(Reason.OUT_OF_MEMORY, f"Pod {pod.name} ran out of memory: {advice}")
    if pod.exit and not pod.eviction:
        message = f"Pod {pod.name} exited with code {pod.exit.code}: see its log"
        return Why(Reason.POD_FAILED, message)
    return Why(Reason.POD_FAILED, f"Pod {pod.name} was stopped: {pod.eviction or 'no cause given'}")
