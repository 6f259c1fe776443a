"""Derives the state of an attempt from its batch Job and that Job's pods."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Final

from quantcal_api.outcome import ExitCode
from quantcal_api.stages import STAGES, Phase, Stage
from quantcal_api.status import Reason
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.decide.attempt_state import (
    AttemptState,
    DesiredState,
    RetryClass,
    Stopped,
    interrupted,
)
from quantcal_operator.decide.diagnosis import (
    Diagnosis,
    diagnose_pod_failure,
    diagnose_wait,
    failed_pod,
)
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.state import Observed
from quantcal_operator.observed.workloads import StageJob
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.stage_job import stage_job

_NODE_TIMEOUT: Final = timedelta(seconds=30)
"""How long a deleted pod may outstay its grace period before its node counts as dead."""


def batch_attempt_state(observed: Observed, context: AttemptContext) -> AttemptState:
    """Returns the attempt's state. `observed` must hold that attempt's resources alone."""
    phase, pods = STAGES[context.stage].phase, observed.pods_of(context.topology.job)
    if not observed.jobs:
        # The pod that was kept for its outcome is all that is left of a Job that has expired.
        if failed := failed_pod(observed.kept_pods):
            return _stopped_by(failed)
        if observed.kept_pods:
            return interrupted(f"The Job of pod {observed.kept_pods[-1].name} was deleted")
        return to_create(phase, stage_job(context))
    (job,) = observed.jobs
    if observed.finished and not (context.plan or observed.reported_plan):
        return _without_a_plan(job, pods)
    if stopped := _stopped(job, pods, observed.now):
        return stopped

    # Between the end of its last pod and its own, a Job is still at work.
    phases = {pod.phase for pod in pods if not pod.disrupted}
    running = job.complete or "Running" in phases or (bool(phases) and "Pending" not in phases)
    if running:
        normal = Diagnosis(Reason.RUNNING, f"Job {job.name} is running")
    else:
        normal = Diagnosis(Reason.STARTING, f"Waiting for the pods of Job {job.name}")
    return DesiredState(phase, diagnose_wait(job, pods, observed.warnings) or normal, running)


def waiting_phase(stage: Stage) -> Phase:
    """Returns the job's phase while the stage has no batch Job."""
    return STAGES[stage].waiting_phase or STAGES[stage].phase


def to_create(phase: Phase, resource: Manifest) -> DesiredState:
    # A NetworkPolicy is made for the RayCluster of the same name.
    kind = "Job" if resource["kind"] == "Job" else "RayCluster"
    message = f"Waiting for the pods of {kind} {resource['metadata']['name']}"
    return DesiredState(phase, Diagnosis(Reason.STARTING, message), create=(resource,))


def _stopped(job: StageJob, pods: Sequence[Pod], now: datetime) -> Stopped | None:
    # The Job would replace an evicted pod for ever, as it does a preempted one.
    if job.failure is not None or (job.is_active and any(pod.evicted for pod in pods)):
        if failed := failed_pod(pods):
            return _stopped_by(failed)
        if pods and pods[-1].disrupted:
            return interrupted(f"The node of pod {pods[-1].name} was shut down")
        message = f"A pod of Job {job.name} was deleted before it had finished"
        return Stopped(Diagnosis(Reason.POD_FAILED, message), RetryClass.FAULT)
    # The Job would also wait for ever for the end of a pod on a dead node.
    for pod in pods:
        if pod.is_live and (pod.node_lost or (pod.gone_by or now) + _NODE_TIMEOUT < now):
            return interrupted(f"The node of pod {pod.name} has stopped answering")
    return None


def _stopped_by(pod: Pod) -> Stopped:
    if pod.exit and pod.exit.is_final:
        return Stopped(
            diagnose_pod_failure(pod), RetryClass.FINAL, rejected=pod.exit.code == ExitCode.REJECTED
        )
    return Stopped(diagnose_pod_failure(pod), RetryClass.FAULT)


def _without_a_plan(prepare: StageJob, pods: Sequence[Pod]) -> Stopped:
    if any(pod.succeeded for pod in pods):
        message = f"Job {prepare.name} left no plan: use a worker image of the operator's version"
        return Stopped(Diagnosis(Reason.POD_FAILED, message), RetryClass.FINAL)
    return interrupted(f"The pod of Job {prepare.name} was deleted before its plan was read")
