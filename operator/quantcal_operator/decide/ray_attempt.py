"""Derives the state of an attempt that runs on Ray from its RayCluster and its driver.

KubeRay replaces a lost worker, and the driver gives it work again. A cluster cannot survive its
head, so losing the head ends the attempt.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_api.pod_resources import ENGINE_ROLES, RAY_ROLES, parallelism_of
from quantcal_api.pods import Role
from quantcal_api.status import Reason
from quantcal_operator.decide.attempt_state import (
    AttemptState,
    DesiredState,
    RetryClass,
    Stopped,
    interrupted,
)
from quantcal_operator.decide.batch_attempt import (
    batch_attempt_state,
    to_create,
    waiting_phase,
)
from quantcal_operator.decide.diagnosis import Diagnosis, diagnose_pod_failure, diagnose_wait
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.state import Observed
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.network_policy import network_policy
from quantcal_operator.resources.ray_cluster import ray_cluster

_RECENT: Final = timedelta(minutes=15)
"""How long a crash counts. A pod shows its last one for life, however well it has run since."""


def ray_attempt_state(
    observed: Observed, context: AttemptContext, operator_namespace: str
) -> AttemptState:
    """Returns the attempt's state. `observed` must hold that attempt's resources alone."""
    driver, phase = batch_attempt_state(observed, context), waiting_phase(context.stage)
    if isinstance(driver, Stopped) and driver.retry_class is RetryClass.FINAL:
        return driver
    if isinstance(driver, Stopped) and _has_expired(observed):
        if driver.diagnosis.reason != Cause.WORKER_FAULT:
            return driver
        # Ray's pods went with the Job, so a preemption can no longer be told from a crash.
        return interrupted(driver.diagnosis.message, RetryClass.UNCLEAR)
    if not observed.clusters:
        if observed.jobs:
            return interrupted("The RayCluster was deleted")
        if not observed.policies:
            return to_create(phase, network_policy(context, operator_namespace))
        return to_create(phase, ray_cluster(context, observed.policies[0].reference))

    (cluster,) = observed.clusters
    if cluster.deleted:
        return interrupted("The RayCluster was deleted")
    trouble = diagnose_wait(cluster, observed.pods_of(*RAY_ROLES), observed.warnings)
    if trouble and cluster.suspended:
        # A queue may take its GPUs back. The cluster then keeps its place, and gets a new driver.
        return DesiredState(phase, trouble, delete=(*observed.jobs, *observed.kept_pods))
    if stopped := _stopped_by_ray(observed):
        return stopped
    if isinstance(driver, Stopped):
        return _explained_by_workers(observed, context, driver)
    if not observed.jobs and not (cluster.provisioned and _has_all_workers(observed, context)):
        waiting = Diagnosis(Reason.STARTING, f"Waiting for the pods of RayCluster {cluster.name}")
        return DesiredState(phase, trouble or waiting)
    return replace(driver, diagnosis=trouble or driver.diagnosis)


def _has_expired(observed: Observed) -> bool:
    """Returns whether Kubernetes has deleted the driver's Job, and with it the cluster."""
    return all(resource.deleted for resource in observed.workloads)


def _stopped_by_ray(observed: Observed) -> Stopped | None:
    if crashed := _crashed(observed, Role.HEAD):
        return Stopped(diagnose_pod_failure(crashed), RetryClass.FAULT)
    heads = [pod for pod in observed.pods_of(Role.HEAD) if pod.is_live and not pod.deleted]
    if any(head.node_lost or head.exit for head in heads):
        return interrupted("The node of Ray's head has stopped answering, or was restarted")
    # KubeRay replaces the head at once, but the new one knows nothing of the old one's nodes.
    crashed = _crashed(observed, *ENGINE_ROLES)
    joined = observed.jobs[0] if observed.jobs else crashed
    if joined and not any(head.created <= joined.created for head in heads):
        return interrupted("Ray's head was preempted or deleted")
    # Once there is a driver, it copes with a worker that crashes.
    return (
        Stopped(diagnose_pod_failure(crashed), RetryClass.FAULT)
        if crashed and not observed.jobs
        else None
    )


def _explained_by_workers(observed: Observed, context: AttemptContext, driver: Stopped) -> Stopped:
    """Refines a driver's WorkerFault with what the pods of Ray's workers show of its cause."""
    if driver.diagnosis.reason != Cause.WORKER_FAULT:
        return driver
    if crashed := _crashed(observed, *ENGINE_ROLES):
        return Stopped(diagnose_pod_failure(crashed), RetryClass.FAULT)
    if not _has_all_workers(observed, context):
        # KubeRay deletes an evicted pod at once, so an eviction looks like a preemption.
        detail = driver.diagnosis.message
        message = f"Ray's workers were preempted, or evicted for memory or disk: {detail}"
        return interrupted(message, RetryClass.UNCLEAR)
    return driver


def _crashed(observed: Observed, *roles: Role) -> Pod | None:
    def lately(pod: Pod) -> bool:
        return not (pod.exit and pod.exit.time) or observed.now - pod.exit.time < _RECENT

    return next((pod for pod in observed.pods_of(*roles) if pod.crashed and lately(pod)), None)


def _has_all_workers(observed: Observed, context: AttemptContext) -> bool:
    """Counts the ready workers, because KubeRay's own condition stays true when they are lost."""
    role = context.topology.workers
    assert role is not None
    ready = sum(pod.ready and not pod.deleted for pod in observed.pods_of(role))
    return ready >= parallelism_of(context.spec, role).hosts
