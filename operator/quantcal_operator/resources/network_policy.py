"""Builds the NetworkPolicy that owns an attempt's RayCluster and keeps other pods away from it."""

from typing import Final

from quantcal_api.pod_resources import RAY_ROLES
from quantcal_api.pods import Role
from quantcal_operator.common.labels import ATTEMPT_LABEL, ROLE_LABEL, UID_LABEL
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.ray_cluster import cluster_name
from quantcal_operator.resources.stage_job import PROGRESS_PORT

_OPERATOR_LABELS: Final = {"app.kubernetes.io/name": "quantcal"}


def network_policy(context: AttemptContext, operator_namespace: str) -> Manifest:
    """Returns a policy that limits ingress alone, since storage and the Hub can be anywhere."""
    owner = context.owner
    roles = [role.value for role in (*RAY_ROLES, Role.DRIVER)]
    ray_pods = {
        "matchLabels": {UID_LABEL: owner.uid},
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "In", "values": roles}],
    }
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": _OPERATOR_LABELS},
    }
    labels = {ATTEMPT_LABEL: context.attempt_label}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owner.resource_metadata(cluster_name(context), labels),
        "spec": {
            "podSelector": ray_pods,
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [{"podSelector": ray_pods}]},
                {"from": [operator], "ports": [{"protocol": "TCP", "port": PROGRESS_PORT}]},
            ],
        },
    }
