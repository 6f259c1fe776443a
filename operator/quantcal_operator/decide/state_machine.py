"""Moves a job through its stages: it starts and ends attempts, suspends the job, or fails it."""

from dataclasses import replace
from typing import NamedTuple

from quantcal_api.outcome import Accuracy, Cause
from quantcal_api.pod_resources import ENGINE_ROLES, as_planned
from quantcal_api.spec import Spec
from quantcal_api.stages import Phase, Stage, Topology
from quantcal_api.status import JobFailure, Reason, Status
from quantcal_operator.decide import attempts, failure_policy
from quantcal_operator.decide.attempt_state import AttemptState, DesiredState, Stopped, interrupted
from quantcal_operator.decide.batch_attempt import batch_attempt_state, waiting_phase
from quantcal_operator.decide.diagnosis import Diagnosis
from quantcal_operator.decide.installation import Installation
from quantcal_operator.decide.ray_attempt import ray_attempt_state
from quantcal_operator.observed.state import Observed
from quantcal_operator.resources.context import AttemptContext


class Transition(NamedTuple):
    status: Status
    desired: DesiredState


def advance(observed: Observed, spec: Spec, installation: Installation) -> Transition:
    """Returns the job's next status, apart from its conditions, and its desired state."""
    status = attempts.record_finished(observed, observed.status, spec)
    if (stage := attempts.next_stage(status, spec)) is None:
        accuracy = observed.reported_accuracy or status.accuracy
        return _at_rest(status, Phase.SUCCEEDED, _success(accuracy))

    image = status.worker_image or installation.worker_image
    planned = as_planned(spec, status.plan)
    context = AttemptContext(observed.owner, planned, image, stage, observed.labels, status.plan)
    violation = installation.violation(spec)
    status = failure_policy.revived(status, spec, context.settings_hash, forbidden=bool(violation))
    if status.failure:
        return failed(status, status.failure)
    if violation:
        return failed(status, JobFailure(cause=Reason.FORBIDDEN, message=violation))
    # A plan suits the image that made it, so an upgrade reaches only jobs that have no plan yet.
    if status.plan is None:
        context = replace(context, default_image=installation.worker_image)
        status = status.replace(worker_image=installation.worker_image)
    return _run_stage(observed, status, context, installation)


def failed(status: Status, failure: JobFailure) -> Transition:
    diagnosis = Diagnosis(failure.cause, failure.message)
    return _at_rest(status.replace(failure=failure), Phase.FAILED, diagnosis)


def _run_stage(
    observed: Observed, status: Status, context: AttemptContext, installation: Installation
) -> Transition:
    spec, now = context.spec, observed.now
    may_start = not spec.suspend and (status.retry is None or status.retry.time <= now)
    if status.attempt is None and may_start:
        status = attempts.begin_attempt(status, context.stage, now)
    state = None
    if attempt := attempts.running_attempt(status):
        observed = observed.of_attempt(attempt)
        context = replace(context, attempt=status.stages[-1].attempts)
        state = _attempt_state(observed, context, installation)
    if isinstance(state, Stopped) and state.diagnosis.reason == Cause.NEXT_ROUND:
        status = attempts.begin_round(status, state, now)
        context = replace(context, stage=Stage.QUANTIZE)
    elif isinstance(state, Stopped):
        status, state = attempts.classify(status, state, progressed=observed.progressed)
        status = attempts.end_attempt(status, state, now)
        ran_with = observed.settings_hash or context.settings_hash
        if failure := failure_policy.failure_after(state, status, spec, ran_with):
            return failed(attempts.record_outputs(status, spec, rejected=state.rejected), failure)
    if spec.suspend:
        resume = Diagnosis(Reason.SUSPENDED, "Set spec.suspend to false to go on")
        return _at_rest(status.replace(start_time=None), Phase.SUSPENDED, resume)

    desired = state if isinstance(state, DesiredState) else _between_attempts(status, context.stage)
    status = _with_start_times(status, desired, observed, context.topology)
    if failure := failure_policy.overdue(desired, status, spec, context.settings_hash, now):
        return failed(status, failure)
    return Transition(status, desired)


def _success(accuracy: Accuracy | None) -> Diagnosis:
    message = "Every stage has finished"
    if accuracy and accuracy.served is False:
        message += ". The checkpoint was only emulated: no engine has served it as it is stored"
    return Diagnosis(Reason.SUCCEEDED, message)


def _at_rest(status: Status, phase: Phase, diagnosis: Diagnosis) -> Transition:
    return Transition(status.replace(attempt=None, retry=None), DesiredState(phase, diagnosis))


def _attempt_state(
    observed: Observed, context: AttemptContext, installation: Installation
) -> AttemptState:
    if context.topology.workers:
        state = ray_attempt_state(observed, context, installation.namespace)
    else:
        state = batch_attempt_state(observed, context)
    waiting = isinstance(state, DesiredState) and not state.running
    if waiting and any(each.settings_hash != context.settings_hash for each in observed.workloads):
        return interrupted("The pod settings were edited before the pods had started")
    return state


def _between_attempts(status: Status, stage: Stage) -> DesiredState:
    assert status.retry is not None
    return DesiredState(waiting_phase(stage), Diagnosis(status.retry.reason, status.retry.message))


def _with_start_times(
    status: Status, desired: DesiredState, observed: Observed, topology: Topology
) -> Status:
    """Sets the times from which activeDeadlineSeconds and provisioningDeadlineSeconds count."""
    status = status.replace(start_time=status.start_time or observed.now)
    if (attempt := status.attempt) is None:
        return status
    since = None
    if _is_provisioning(desired, observed, topology):
        since = attempt.provisioning_since or observed.now
    return status.replace(attempt=attempt.replace(provisioning_since=since))


def _is_provisioning(desired: DesiredState, observed: Observed, topology: Topology) -> bool:
    """Returns whether the attempt may be holding GPUs that nothing uses yet."""
    if desired.running:
        return False
    holding = any(pod.placed and pod.is_live for pod in observed.pods_of(*ENGINE_ROLES))
    if not topology.workers:
        return holding
    admitted = any(not cluster.suspended for cluster in observed.clusters)
    # A queue may also hold back the driver, or some of the workers, while the rest sit idle.
    return admitted and (holding or desired.diagnosis.reason != Reason.QUEUED)
