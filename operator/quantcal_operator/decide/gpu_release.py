"""Chooses the patches that free a stage's GPUs when it ends, even if the operator is down.

Kubernetes frees a RayCluster by itself. The cluster belongs to its NetworkPolicy, which is handed
to the driver's Job, which expires soon after the driver has ended. The driver's pod gets the
CalibrationJob as a second owner, so it outlives its Job and keeps the outcome and the log. Nothing
has a finalizer, so no deletion waits for the operator.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from quantcal_operator.common.manifest import Manifest
from quantcal_operator.observed.pods import STOP_AT_ONCE, Pod
from quantcal_operator.observed.state import Deletable, Observed
from quantcal_operator.observed.workloads import StageJob


class Patch(NamedTuple):
    kind: str
    name: str
    body: Manifest
    """A JSON merge patch."""


def patches(
    observed: Observed, attempt: str | None, deleting: Sequence[Deletable]
) -> tuple[Patch, ...]:
    """Returns the patches for the current `attempt`. `deleting` is what is deleted after them."""
    expiring = [job for job in _staying(observed, deleting) if job.expires]
    return (
        *_keep_pods(observed, expiring),
        *_hand_over_policy(observed, attempt, expiring),
        *(
            Patch(pod.kind, pod.name, {"spec": STOP_AT_ONCE})
            for pod in observed.pods
            if pod.lingers
        ),
    )


def abandoned_pods(observed: Observed, deleting: Sequence[Deletable]) -> list[Pod]:
    """Returns the kept pods that still run without their Job, which must be deleted by name."""
    attempts = {job.attempt for job in _staying(observed, deleting)}
    return [pod for pod in observed.kept_pods if pod.is_live and pod.attempt not in attempts]


def _staying(observed: Observed, deleting: Sequence[Deletable]) -> list[StageJob]:
    return [job for job in observed.jobs if not job.deleted and job not in deleting]


def _keep_pods(observed: Observed, expiring: Sequence[StageJob]) -> Iterator[Patch]:
    uids = {job.uid for job in expiring}
    for pod in observed.pods:
        if not (pod.kept or pod.deleted) and any(each["uid"] in uids for each in pod.owners):
            yield Patch(pod.kind, pod.name, _owned_by(*pod.owners, observed.owner.reference))


def _hand_over_policy(
    observed: Observed, attempt: str | None, expiring: Sequence[StageJob]
) -> Iterator[Patch]:
    """Gives the policy to the driver's Job, or to the CalibrationJob while there is no driver."""
    drivers = (job.reference for job in expiring if job.attempt == attempt)
    owner = next(drivers, observed.owner.reference | {"controller": True})
    for policy in observed.policies:
        if policy.attempt == attempt and policy.owner_uids != (owner["uid"],):
            yield Patch(policy.kind, policy.name, _owned_by(owner))


def _owned_by(*owners: Manifest) -> Manifest:
    return {"metadata": {"ownerReferences": list(owners)}}
