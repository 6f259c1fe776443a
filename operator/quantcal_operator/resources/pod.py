"""Builds the pod template that a job's pods share. It passes Pod Security `restricted`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from quantcal_api.locations import (
    CACHE_DIR_VARIABLE,
    NO_TELEMETRY,
    RETRY_SECONDS_VARIABLE,
    VERIFIES_ELSEWHERE_VARIABLE,
)
from quantcal_api.outcome import PlanSummary
from quantcal_api.pod_resources import DEFAULT_REQUESTS, GPU, cached_bytes, gpus
from quantcal_api.pods import EnvVar, Role
from quantcal_api.spec import Spec
from quantcal_operator.common.labels import ATTEMPT_LABEL, CONTAINER, ROLE_LABEL
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.resources import queues
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.volumes import CACHE_DIR, HOME, SCRATCH, Mount, claim_mounts

POD_IP: Final = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
STORAGE_RETRY_ENV: Final = {RETRY_SECONDS_VARIABLE: {"value": "120"}}
"""Waiting for storage to come back costs less than loading a large model again."""

_ENV: Final = {
    "HOME": {"value": HOME},
    **{name: {"value": value} for name, value in NO_TELEMETRY.items()},
}
_DEFAULT_ENV: Final = {
    CACHE_DIR_VARIABLE: {"value": CACHE_DIR},
    # PyTorch asks for the user's name, and an assigned user id has none in /etc/passwd.
    "USER": {"value": "quantcal"},
}
# Ray's pods talk on ports that they choose at random, which a service mesh's proxy does not pass.
_DEFAULT_LABELS: Final = {"sidecar.istio.io/inject": "false"}
_DEFAULT_ANNOTATIONS: Final = {
    "linkerd.io/inject": "disabled",
    # To save one node, an autoscaler would make the whole stage load its model again.
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "kubectl.kubernetes.io/default-container": CONTAINER,
}
# No id is set. OpenShift refuses all but its own, and fsGroup would change the files on a claim.
_POD_SECURITY: Final = {
    "runAsNonRoot": True,
    # Otherwise, with an fsGroup, every pod would walk the whole of a model cache before it starts.
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CONTAINER_SECURITY: Final = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
RDMA_SECURITY: Final = _CONTAINER_SECURITY | {
    # Kubernetes gives an added capability only to root, who then needs the second one to use the
    # files of the job's other pods.
    "runAsNonRoot": False,
    "runAsUser": 0,
    "capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK", "DAC_OVERRIDE"]},
}
_MIB: Final = 2**20
_LOGS_AND_KERNELS: Final = 512 * _MIB
_COPIED_TO_THE_POD: Final = {
    "affinity",
    "image_pull_secrets",
    "node_selector",
    "priority_class_name",
    "runtime_class_name",
    "scheduler_name",
    "service_account_name",
    "tolerations",
}


@dataclass(frozen=True)
class Extras:
    """What one role adds to the shared template."""

    pod: Manifest = field(default_factory=dict)
    container: Manifest = field(default_factory=dict)
    env: Mapping[str, Manifest] = field(default_factory=dict)
    """Variables that the pod cannot work without. They override the job's own."""
    default_env: Mapping[str, Manifest] = field(default_factory=dict)
    """Variables that the job's own override."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()


def pod_template(context: AttemptContext, role: Role, extras: Extras) -> Manifest:
    settings = context.spec.pods.for_role(role)
    mounts = [*SCRATCH, *claim_mounts(context.spec, role), *extras.mounts]
    container = {
        "name": CONTAINER,
        "image": settings.image or context.default_image,
        **settings.model_dump(include={"image_pull_policy"}, exclude_none=True),
        "env": _env(context.spec, role, settings.env, extras),
        "envFrom": _credentials(context.spec, role),
        "resources": _requirements(context.spec, role, context.plan),
        "securityContext": _CONTAINER_SECURITY,
        "volumeMounts": [mount.for_container for mount in mounts],
        **extras.container,
    }
    labels = _DEFAULT_LABELS | queues.pod_labels(settings.labels, context.queue_labels(role))
    ours = {ROLE_LABEL: role.value, ATTEMPT_LABEL: context.attempt_label}
    annotations = {
        **_DEFAULT_ANNOTATIONS,
        **queues.pod_annotations(labels),
        **settings.annotations,
        **extras.annotations,
    }
    ids = settings.security_context.model_dump(exclude_defaults=True)
    return {
        "metadata": {"labels": labels | context.owner.labels | ours, "annotations": annotations},
        "spec": {
            **settings.model_dump(include=_COPIED_TO_THE_POD, exclude_defaults=True),
            "automountServiceAccountToken": False,
            # A Service called vllm or ray would set variables that those programs read.
            "enableServiceLinks": False,
            "securityContext": _POD_SECURITY | ids,
            "containers": [container],
            "volumes": [mount.for_pod for mount in mounts],
            **extras.pod,
        },
    }


def _env(spec: Spec, role: Role, asked: Sequence[EnvVar], extras: Extras) -> list[Manifest]:
    own = {each.name: _literal(each) for each in asked}
    env = {**_DEFAULT_ENV, **extras.default_env, **own, **_ENV, **extras.env}
    verify = spec.pods.verify
    elsewhere = verify.node_selector or verify.affinity or verify.tolerations or verify.image
    if role is Role.CALIBRATE and elsewhere:
        env[VERIFIES_ELSEWHERE_VARIABLE] = {"value": "1"}
    return [{"name": name, **source} for name, source in env.items()]


def _literal(variable: EnvVar) -> Manifest:
    if variable.value is None:
        return variable.model_dump(include={"value_from"})
    # The kubelet expands $(NAME), and turns $$ into $.
    return {"value": variable.value.replace("$", "$$")}


def _credentials(spec: Spec, role: Role) -> list[Manifest]:
    if spec.storage.secret_name is None or role is Role.HEAD:
        return []
    return [{"secretRef": {"name": spec.storage.secret_name}}]


def _requirements(spec: Spec, role: Role, plan: PlanSummary | None) -> Manifest:
    """Returns the user's requests and limits over the defaults, with the GPUs of the role."""
    asked = spec.pods.for_role(role).resources
    defaults = dict(DEFAULT_REQUESTS[role])
    if plan and (cached := cached_bytes(spec, role, plan)):
        defaults["ephemeral-storage"] = f"{math.ceil((cached + _LOGS_AND_KERNELS) / _MIB)}Mi"
    # Where the user gave only a limit, Kubernetes requests as much, and a default might exceed it.
    requests = {name: amount for name, amount in defaults.items() if name not in asked.limits}
    held = {GPU: count} if (count := gpus(spec, role)) else {}
    return {
        side: {name: amount for name, amount in amounts.items() if name != GPU} | held
        for side, amounts in (("requests", requests | asked.requests), ("limits", asked.limits))
    }
