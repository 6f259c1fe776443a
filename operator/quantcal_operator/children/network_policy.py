"""The NetworkPolicy that keeps other pods away from a job's Ray cluster."""

from typing import Final

from quantcal_api.pods import Role
from quantcal_api.shape import RAY_ROLES
from quantcal_operator.children.blueprint import Blueprint
from quantcal_operator.children.identity import ROLE_LABEL, UID_LABEL, Manifest
from quantcal_operator.children.stage_job import PROGRESS_PORT

_OPERATOR_LABELS: Final = {"app.kubernetes.io/name": "quantcal"}


def network_policy(blueprint: Blueprint, operator_namespace: str) -> Manifest:
    """One for all stages and attempts. Egress is left open: storage and the Hub can be anywhere."""
    owner = blueprint.owner
    roles = [role.value for role in (*RAY_ROLES, Role.DRIVER)]
    ray_pods = {
        "matchLabels": {UID_LABEL: owner.uid},
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": roles}],
    }
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": _OPERATOR_LABELS},
    }
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.child_metadata(owner.child_name("ray"), labels={}),
        "spec": {
            "podSelector": ray_pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": ray_pods}]},
                {"from": [operator], "ports": [{"protocol": "TCP", "port": PROGRESS_PORT}]},
            ],
        },
    }
