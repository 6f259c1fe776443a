"""Chooses the labels that put a workload in a queue of Kueue, Volcano or KAI.

Kueue reads them on a Job or a RayCluster. KubeRay reads Volcano's and KAI's on a RayCluster, and
makes a gang of its pods. For the pod of a plain Job, those two look at the pod itself.
"""

from collections.abc import Mapping
from typing import Final

from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_operator.common.manifest import Manifest

_KUEUE: Final = "kueue.x-k8s.io/"
_VOLCANO_QUEUE: Final = "volcano.sh/queue-name"
_KAI_QUEUE: Final = "kai.scheduler/queue"
_PREFIXES: Final = (
    _KUEUE,
    "volcano.sh/",
    "kai.scheduler/",
    "ray.io/gang-scheduling-enabled",
    "ray.io/priority-class-name",
    "ray.io/scheduler-name",
)


def queue_labels(job_labels: Mapping[str, str], spec: Spec, role: Role) -> dict[str, str]:
    """Returns the queue labels of the Job or the RayCluster whose pods have this role."""
    labels = {**job_labels, **spec.pods.for_role(role).labels}
    return {name: value for name, value in labels.items() if name.startswith(_PREFIXES)}


def pod_labels(own: Mapping[str, str], queue: Mapping[str, str]) -> dict[str, str]:
    """Returns a pod's labels without Kueue's, which would queue the pod a second time."""
    return without_kueue({**queue, **own})


def without_kueue(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if not name.startswith(_KUEUE)}


def pod_annotations(labels: Mapping[str, str]) -> dict[str, str]:
    queue = labels.get(_VOLCANO_QUEUE)
    return {"scheduling.volcano.sh/queue-name": queue} if queue else {}


def waits_for_a_gang(pod: Manifest) -> bool:
    """Returns whether Volcano or KAI places the pod. Their queued pods just stay unplaced."""
    labels, scheduler = pod["metadata"]["labels"], pod["spec"].get("schedulerName")
    named = _VOLCANO_QUEUE in labels or _KAI_QUEUE in labels
    return scheduler == "volcano" or (named and scheduler not in (None, "default-scheduler"))
