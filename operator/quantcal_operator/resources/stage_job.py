"""Builds the batch Job that runs one stage as `quantcal STAGE JOBFILE`."""

import json
from typing import Final

from quantcal_api.job import API_VERSION, GROUP, KIND
from quantcal_api.locations import NO_QUANTIZE_GPU_VARIABLE
from quantcal_api.pod_resources import keeps_quantize_off_gpus
from quantcal_api.stages import Stage
from quantcal_operator.common.labels import CONTAINER, SETTINGS_ANNOTATION
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.resources.context import AttemptContext
from quantcal_operator.resources.pod import STORAGE_RETRY_ENV, Extras, pod_template
from quantcal_operator.resources.ray_cluster import node_variables, ray_address
from quantcal_operator.resources.volumes import annotation_as_file

# The spec is a file, because the kubelet would expand a user's $(NAME) in an argument or variable.
_DOCUMENT_ANNOTATION: Final = f"{GROUP}/document"
_DOCUMENT_PATH: Final = "/etc/quantcal/job.json"

PROGRESS_PORT: Final = 8090

# The operator counts faults and starts each attempt. The Job only replaces a pod that was drained
# or preempted, which says nothing about the work.
_REPLACE_IF_DISRUPTED: Final = {
    "action": "Ignore",
    "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
}
_FAIL_WITH_THE_WORKER: Final = {
    "action": "FailJob",
    "onExitCodes": {"containerName": CONTAINER, "operator": "NotIn", "values": [0]},
}

_DRIVER_TTL_SECONDS: Final = 30
"""The RayCluster goes with the driver's Job. A running operator has this long to see Ray's pods as
the driver left them, and to save a cluster that its queue has suspended."""


def stage_job(context: AttemptContext) -> Manifest:
    role = context.topology.job
    expiry = {"ttlSecondsAfterFinished": _DRIVER_TTL_SECONDS} if context.topology.workers else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": context.metadata(context.stage, role),
        "spec": {
            **_pods_without_retries(context),
            **expiry,
            "template": pod_template(context, role, _extras(context)),
        },
    }


def _pods_without_retries(context: AttemptContext) -> Manifest:
    if (pods := context.topology.shards) is None:
        return {"backoffLimit": 0, "podFailurePolicy": {"rules": [_REPLACE_IF_DISRUPTED]}}
    return {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # A pod whose sidecar had to be stopped counts as failed, and must not end the others.
        "backoffLimitPerIndex": 0,
        "podFailurePolicy": {"rules": [_REPLACE_IF_DISRUPTED, _FAIL_WITH_THE_WORKER]},
    }


def _extras(context: AttemptContext) -> Extras:
    stage = context.stage
    args = [stage.value, _DOCUMENT_PATH, "--outcome-file", "/dev/termination-log"]
    env: dict[str, Manifest] = {}
    annotations = {_DOCUMENT_ANNOTATION: _document(context)}
    if stage is Stage.PREPARE and keeps_quantize_off_gpus(context.spec):
        env[NO_QUANTIZE_GPU_VARIABLE] = {"value": "1"}
    if stage is Stage.CALIBRATE:
        args += ["--progress-port", str(PROGRESS_PORT)]
    if context.topology.workers:
        args += ["--ray-address", ray_address(context)]
        # KubeRay has this many seconds to replace lost workers, once no rank is left.
        args += ["--wait-for-nodes", "600"]
        env |= node_variables(context)
        # The driver's pod outlives its Job, and is then the only record of the settings.
        annotations[SETTINGS_ANNOTATION] = context.settings_hash
    return Extras(
        pod={"restartPolicy": "Never"},
        container={"args": args},
        env=env,
        # `prepare` is the first to meet a misspelt endpoint, and should say so at once.
        default_env={} if stage is Stage.PREPARE else STORAGE_RETRY_ENV,
        annotations=annotations,
        mounts=[annotation_as_file(_DOCUMENT_ANNOTATION, _DOCUMENT_PATH)],
    )


def _document(context: AttemptContext) -> str:
    """Returns the job file that the pod reads, without the fields that have their default.

    A job keeps its worker image through an upgrade, and that worker would refuse the newer fields
    that the API server has since filled in.
    """
    asked = context.spec
    # Left to itself, `prepare` would find no GPU in its pod and plan for a CPU.
    if asked.engine.device == "auto":
        asked = asked.replace(engine=asked.engine.replace(device="cuda"))
    spec = asked.model_dump(mode="json", exclude={"pods"}, exclude_defaults=True)
    metadata = {"name": context.owner.name}
    return json.dumps({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec})
