"""What a pod asks the scheduler for: the user's figures, else ours, and the plan's GPUs."""

import math
from typing import Final

from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.shape import GPU, cached_bytes, gpus
from quantcal_api.spec import Spec
from quantcal_operator.children.identity import Manifest

_MIB: Final = 2**20
_LOGS_AND_KERNELS: Final = 512 * _MIB

# Requests only. A limit that suited one model would kill the pods of a larger one.
_DEFAULT_REQUESTS: Final[dict[Role, dict[str, str]]] = {
    Role.PREPARE: {"cpu": "1", "memory": "2Gi"},
    Role.HEAD: {"cpu": "500m", "memory": "2Gi"},
    Role.CALIBRATE: {"cpu": "2", "memory": "8Gi"},
    Role.DRIVER: {"cpu": "500m", "memory": "2Gi"},
    Role.MERGE: {"cpu": "1", "memory": "4Gi"},
    Role.QUANTIZE: {"cpu": "2", "memory": "8Gi"},
    Role.VERIFY: {"cpu": "2", "memory": "8Gi"},
}


def resources(spec: Spec, role: Role, plan: PlanSummary | None) -> Manifest:
    asked = spec.pods.for_role(role).resources
    defaults = dict(_DEFAULT_REQUESTS[role])
    if plan and (cached := cached_bytes(spec, role, plan)):
        defaults["ephemeral-storage"] = f"{math.ceil((cached + _LOGS_AND_KERNELS) / _MIB)}Mi"
    # Where the user gave only a limit, Kubernetes requests as much, and ours might exceed it.
    requests = {name: amount for name, amount in defaults.items() if name not in asked.limits}
    held = {GPU: count} if (count := gpus(spec, role)) else {}
    return {
        side: {name: amount for name, amount in amounts.items() if name != GPU} | held
        for side, amounts in (("requests", requests | asked.requests), ("limits", asked.limits))
    }
