"""How an attempt with a RayCluster stands. Only its own children are seen here.

KubeRay replaces a lost worker, and the driver gives it work again. Nothing outlives the head, so
its loss ends the attempt.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Final

from quantcal_api.outcome import Cause
from quantcal_api.pods import Role
from quantcal_api.shape import ENGINE_ROLES, RAY_ROLES, parallelism_of
from quantcal_api.status import Reason
from quantcal_operator.children.blueprint import Blueprint
from quantcal_operator.children.network_policy import network_policy
from quantcal_operator.children.ray_cluster import ray_cluster
from quantcal_operator.decide.batch_attempt import (
    WAITING_PHASES,
    interrupted,
    judge_batch,
    to_create,
)
from quantcal_operator.decide.diagnosis import Why, why_pod_failed, why_waiting
from quantcal_operator.decide.verdict import Blame, Ended, Going, Verdict
from quantcal_operator.observed import Observed
from quantcal_operator.observed.pods import Pod

_RECENT: Final = timedelta(minutes=15)
"""A pod shows its last crash for as long as it lives, however well it has run since."""


def judge_ray(seen: Observed, blueprint: Blueprint, operator_namespace: str) -> Verdict:
    driver, phase = judge_batch(seen, blueprint), WAITING_PHASES[blueprint.stage]
    is_final = isinstance(driver, Ended) and driver.blame is Blame.FINAL
    if is_final or any(job.complete for job in seen.jobs):
        return driver
    if not seen.clusters:
        if seen.jobs:
            return interrupted("The RayCluster was deleted")
        policy = network_policy(blueprint, operator_namespace)
        return to_create(phase, policy, ray_cluster(blueprint))

    (cluster,) = seen.clusters
    trouble = why_waiting(cluster, seen.pods_of(*RAY_ROLES), seen.warnings)
    if trouble and cluster.suspended:
        # A queue may take its GPUs back. The cluster then keeps its place, and gets a new driver.
        return Going(phase, trouble, delete=seen.jobs)
    if ended := _ended_by_ray(seen):
        return ended
    if isinstance(driver, Ended):
        return _blamed_on_workers(seen, blueprint, driver)
    if not seen.jobs and not (cluster.provisioned and _has_all_workers(seen, blueprint)):
        waiting = Why(Reason.STARTING, f"Waiting for the pods of RayCluster {cluster.name}")
        return Going(phase, trouble or waiting)
    return replace(driver, why=trouble or driver.why)


def _ended_by_ray(seen: Observed) -> Ended | None:
    if crashed := _crashed(seen, Role.HEAD):
        return Ended(why_pod_failed(crashed), Blame.FAULT)
    heads = [pod for pod in seen.pods_of(Role.HEAD) if pod.is_live and not pod.deleted]
    if any(head.node_lost or head.exit for head in heads):
        return interrupted("The node of Ray's head has stopped answering, or was restarted")
    # KubeRay replaces the head at once, but the new one knows nothing of the old one's nodes.
    crashed = _crashed(seen, *ENGINE_ROLES)
    joined = seen.jobs[0] if seen.jobs else crashed
    if joined and not any(head.created <= joined.created for head in heads):
        return interrupted("Ray's head was preempted or deleted")
    # Once there is a driver, it copes with a worker that crashes.
    return Ended(why_pod_failed(crashed), Blame.FAULT) if crashed and not seen.jobs else None


def _blamed_on_workers(seen: Observed, blueprint: Blueprint, driver: Ended) -> Ended:
    """The driver knows that its ranks were lost. Their pods may tell why."""
    if driver.why.reason != Cause.WORKER_FAULT:
        return driver
    if crashed := _crashed(seen, *ENGINE_ROLES):
        return Ended(why_pod_failed(crashed), Blame.FAULT)
    if not _has_all_workers(seen, blueprint):
        # KubeRay deletes an evicted pod at once, and with it the difference.
        message = (
            f"Ray's workers were preempted, or evicted for memory or disk: {driver.why.message}"
        )
        return Ended(Why(Reason.INTERRUPTED, message), Blame.UNCLEAR)
    return driver


def _crashed(seen: Observed, *roles: Role) -> Pod | None:
    def lately(pod: Pod) -> bool:
        return not (pod.exit and pod.exit.time) or seen.now - pod.exit.time < _RECENT

    return next((pod for pod in seen.pods_of(*roles) if pod.crashed and lately(pod)), None)


def _has_all_workers(seen: Observed, blueprint: Blueprint) -> bool:
    """KubeRay's condition covers only the pods that exist, and stays true when they go."""
    role = blueprint.shape.workers
    assert role is not None
    ready = sum(pod.ready and not pod.deleted for pod in seen.pods_of(role))
    return ready >= parallelism_of(blueprint.spec, role).hosts
