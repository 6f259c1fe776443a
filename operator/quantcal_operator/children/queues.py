"""Which labels put a child in a queue: Kueue's, Volcano's or KAI's.

Kueue reads them on a Job or a RayCluster. KubeRay reads Volcano's and KAI's on a RayCluster, and
makes a gang of its pods. For the pod of a plain Job, those two look at the pod itself.
"""

from collections.abc import Mapping
from typing import Final

from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_operator.children.identity import Manifest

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
    """For the Job or the RayCluster whose pods have this role."""
    labels = {**job_labels, **spec.pods.for_role(role).labels}
    return {name: value for name, value in labels.items() if name.startswith(_PREFIXES)}


def pod_labels(own: Mapping[str, str], queue: Mapping[str, str]) -> dict[str, str]:
    """Without Kueue's, by which it would queue the pod a second time."""
    labels = {**queue, **own}
    return {name: value for name, value in labels.items() if not name.startswith(_KUEUE)}


def pod_annotations(labels: Mapping[str, str]) -> dict[str, str]:
    queue = labels.get(_VOLCANO_QUEUE)
    return {"scheduling.volcano.sh/queue-name": queue} if queue else {}


def waits_for_a_gang(pod: Manifest) -> bool:
    """Volcano and KAI keep no queue apart: their pods just stay unplaced until their turn."""
    labels, scheduler = pod["metadata"]["labels"], pod["spec"].get("schedulerName")
    named = _VOLCANO_QUEUE in labels or _KAI_QUEUE in labels
    return scheduler == "volcano" or (named and scheduler not in (None, "default-scheduler"))
