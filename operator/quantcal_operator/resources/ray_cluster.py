"""Builds the RayCluster that holds a job's GPUs while it calibrates, or verifies across hosts."""

import json
from typing import Final

from quantcal_api.job import GROUP
from quantcal_api.locations import NODE_IP_VARIABLE, REPLICA_LABEL
from quantcal_api.pod_resources import gpus, parallelism_of
from quantcal_api.pods import Role
from quantcal_api.stages import STAGES
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.pod import (
    POD_IP,
    RDMA_SECURITY,
    STORAGE_RETRY_ENV,
    Extras,
    pod_template,
)
from quantcal_operator.resources.volumes import HOME, annotation_as_file

_OLDEST_RAY: Final = "2.61.0"
"""The version that KubeRay is told of. It allows token authentication only for a recent Ray."""
_GCS_PORT: Final = 6379
_RAYLET_PORT: Final = 6380
_BOOTSTRAP_ANNOTATION: Final = f"{GROUP}/ray-bootstrap"
# The head's Service selects on KubeRay's values for these.
_KUBERAY_LABELS: Final = ("app.kubernetes.io/name", "app.kubernetes.io/created-by")

# KubeRay pastes these into a shell command, so no text from a spec may be among them.
_START_PARAMS: Final = {
    "node-ip-address": f"${NODE_IP_VARIABLE}",
    "node-manager-port": str(_RAYLET_PORT),
    # Results travel through object storage. By default Ray would take 30% of the memory.
    "object-store-memory": str(256 * 2**20),
}

_REPLICA_INDEX: Final = "metadata.labels['ray.io/worker-group-replica-index']"
_WORKER_VARIABLES: Final[dict[str, Manifest]] = {
    "VLLM_HOST_IP": POD_IP,
    "QUANTCAL_REPLICA": {"valueFrom": {"fieldRef": {"fieldPath": _REPLICA_INDEX}}},
    # The kubelet fills this in from the variable above.
    "RAY_OVERRIDE_LABELS": {"value": json.dumps({REPLICA_LABEL: "$(QUANTCAL_REPLICA)"})},
}

# KubeRay's own probes ask the dashboard, which is off. A raylet listens once it has joined.
_RAYLET_IS_UP: Final = {"tcpSocket": {"port": _RAYLET_PORT}, "timeoutSeconds": 5}
_PROBES: Final = {
    "startupProbe": _RAYLET_IS_UP | {"periodSeconds": 2, "failureThreshold": 150},
    "readinessProbe": _RAYLET_IS_UP | {"periodSeconds": 5},
    "livenessProbe": _RAYLET_IS_UP | {"periodSeconds": 10, "failureThreshold": 12},
}
# A Ray pod has nothing to save, and its GPUs are wanted back.
_QUICK_EXIT: Final = {"terminationGracePeriodSeconds": 5}


def ray_address(context: AttemptContext) -> str:
    return f"{cluster_name(context)}-head-svc:{_GCS_PORT}"


def node_variables(context: AttemptContext) -> dict[str, Manifest]:
    """Returns the variables that join a pod to Ray. KubeRay would let a user's values stand."""
    # KubeRay makes this Secret, so the operator never sees the token.
    token = {"name": cluster_name(context), "key": "auth_token"}
    return {
        NODE_IP_VARIABLE: POD_IP,
        "RAY_AUTH_MODE": {"value": "token"},
        "RAY_AUTH_TOKEN": {"valueFrom": {"secretKeyRef": token}},
    }


def ray_cluster(context: AttemptContext, policy: Manifest) -> Manifest:
    """Returns the cluster, whose owner is the NetworkPolicy that `policy` refers to.

    The driver's Job must not own the cluster directly: KAI would take Ray's pods for that Job's,
    and break up their gang.
    """
    role = context.topology.workers
    assert role is not None
    metadata = context.metadata(_suffix(context), role)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": metadata | {"ownerReferences": [policy]},
        "spec": {
            "authOptions": {"mode": "token"},
            "rayVersion": _OLDEST_RAY,
            "headGroupSpec": _head(context),
            "workerGroupSpecs": [_workers(context, role)],
        },
    }


def cluster_name(context: AttemptContext) -> str:
    return context.resource_name(_suffix(context))


def _suffix(context: AttemptContext) -> str:
    suffix = STAGES[context.stage].cluster_suffix
    assert suffix is not None
    return suffix


def _head(context: AttemptContext) -> Manifest:
    extras = Extras(
        pod=_QUICK_EXIT,
        container=_PROBES | {"ports": [{"name": "gcs-server", "containerPort": _GCS_PORT}]},
        env=node_variables(context),
        # Without this file the head asks cloud metadata addresses where it is running.
        annotations={_BOOTSTRAP_ANNOTATION: "{}"},
        mounts=[annotation_as_file(_BOOTSTRAP_ANNOTATION, f"{HOME}/ray_bootstrap_config.yaml")],
    )
    return {
        "rayStartParams": {
            **_START_PARAMS,
            "num-cpus": "0",
            "num-gpus": "0",
            "include-dashboard": "false",
            "disable-usage-stats": "true",
            "no-monitor": "true",
        },
        "template": _ray_pod(context, Role.HEAD, extras),
    }


def _workers(context: AttemptContext, role: Role) -> Manifest:
    parallelism = parallelism_of(context.spec, role)
    rdma = {"securityContext": RDMA_SECURITY} if context.spec.pods.rdma else {}
    env = node_variables(context) | _WORKER_VARIABLES
    extras = Extras(
        pod=_QUICK_EXIT, container=_PROBES | rdma, env=env, default_env=STORAGE_RETRY_ENV
    )
    return {
        "groupName": "engines",
        "replicas": parallelism.data_parallel,
        "minReplicas": parallelism.data_parallel,
        "maxReplicas": parallelism.data_parallel,
        "numOfHosts": parallelism.hosts_per_replica,
        "rayStartParams": {
            **_START_PARAMS,
            # Each tensor-parallel rank gets one CPU, so placement is the same with no GPUs.
            "num-cpus": str(parallelism.gpus_per_host),
            "num-gpus": str(gpus(context.spec, role)),
        },
        "template": _ray_pod(context, role, extras),
    }


def _ray_pod(context: AttemptContext, role: Role, extras: Extras) -> Manifest:
    template = pod_template(context, role, extras)
    for label in _KUBERAY_LABELS:
        template["metadata"]["labels"].pop(label, None)
    return template
