"""The pod template that all of a job's pods share. It passes Pod Security `restricted`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from quantcal_api.locations import CACHE_DIR_VARIABLE
from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import EnvVar, Role
from quantcal_api.spec import Spec
from quantcal_operator.children.identity import ROLE_LABEL, Manifest, Owner
from quantcal_operator.children.resources import resources
from quantcal_operator.children.volumes import CACHE_DIR, HOME, SCRATCH, Mount, claim_mounts

NODE_IP_VARIABLE: Final = "QUANTCAL_NODE_IP"
POD_IP: Final = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}

_USER: Final = 1000
_ENV: Final = {
    "HOME": {"value": HOME},
    CACHE_DIR_VARIABLE: {"value": CACHE_DIR},
    "HF_HUB_DISABLE_TELEMETRY": {"value": "1"},
    "RAY_USAGE_STATS_ENABLED": {"value": "0"},
    "VLLM_NO_USAGE_STATS": {"value": "1"},
}
_POD_SECURITY: Final = {
    "runAsNonRoot": True,
    "runAsUser": _USER,
    "runAsGroup": _USER,
    "fsGroup": _USER,
    # Otherwise every pod would walk the whole of a model cache before it starts.
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CONTAINER_SECURITY: Final = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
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
class Blueprint:
    """All that a job's children are made from."""

    owner: Owner
    spec: Spec
    default_image: str
    plan: PlanSummary | None = None


@dataclass(frozen=True)
class Extras:
    """What one role adds to the shared template."""

    pod: Manifest = field(default_factory=dict)
    container: Manifest = field(default_factory=dict)
    env: Mapping[str, Manifest] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()


def pod_template(blueprint: Blueprint, role: Role, extras: Extras) -> Manifest:
    settings = blueprint.spec.pods.for_role(role)
    mounts = [*SCRATCH, *claim_mounts(blueprint.spec, role), *extras.mounts]
    env = {**{each.name: _literal(each) for each in settings.env}, **_ENV, **extras.env}
    container = {
        "name": "worker",
        "image": settings.image or blueprint.default_image,
        **settings.model_dump(include={"image_pull_policy"}, exclude_none=True),
        "env": [{"name": name, **source} for name, source in env.items()],
        "envFrom": _credentials(blueprint.spec, role),
        "resources": resources(blueprint.spec, role, blueprint.plan),
        "securityContext": _CONTAINER_SECURITY,
        "volumeMounts": [mount.for_container for mount in mounts],
        **extras.container,
    }
    return {
        "metadata": {
            "labels": {**settings.labels, **blueprint.owner.labels, ROLE_LABEL: role.value},
            "annotations": {**settings.annotations, **extras.annotations},
        },
        "spec": {
            **settings.model_dump(include=_COPIED_TO_THE_POD, exclude_defaults=True),
            "automountServiceAccountToken": False,
            # A Service called vllm or ray would set variables that those programs read.
            "enableServiceLinks": False,
            "securityContext": _POD_SECURITY,
            "containers": [container],
            "volumes": [mount.for_pod for mount in mounts],
            **extras.pod,
        },
    }


def _literal(variable: EnvVar) -> Manifest:
    if variable.value is None:
        return variable.model_dump(include={"value_from"})
    # The kubelet expands $(NAME), and turns $$ into $.
    return {"value": variable.value.replace("$", "$$")}


def _credentials(spec: Spec, role: Role) -> list[Manifest]:
    if spec.storage.secret_name is None or role is Role.HEAD:
        return []
    return [{"secretRef": {"name": spec.storage.secret_name}}]
