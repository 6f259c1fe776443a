"""The batch Job that runs one stage as `quantcal STAGE JOBFILE`."""

import json
from typing import Final

from quantcal_api.job import GROUP, KIND, VERSION
from quantcal_api.outcome import ExitCode
from quantcal_api.pods import Role
from quantcal_api.status import Stage
from quantcal_operator.children.identity import Manifest
from quantcal_operator.children.pod import NODE_IP_VARIABLE, POD_IP, Blueprint, Extras, pod_template
from quantcal_operator.children.ray_cluster import ray_address
from quantcal_operator.children.volumes import annotation_as_file

ROLES: Final = {
    Stage.PREPARE: Role.PREPARE,
    Stage.CALIBRATE: Role.DRIVER,
    Stage.MERGE: Role.MERGE,
    Stage.QUANTIZE: Role.QUANTIZE,
}
"""The role of the pods of each stage's Job."""

# A file, because in an argument or a variable the kubelet would expand a user's $(NAME).
_DOCUMENT_ANNOTATION: Final = f"{GROUP}/document"
_DOCUMENT_PATH: Final = "/etc/quantcal/job.json"

_FAILURE_POLICY: Final = {
    "rules": [
        # A drained or preempted pod says nothing about the job, so it costs no retry.
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [ExitCode.FINAL.value]}},
    ]
}


def stage_job(blueprint: Blueprint, stage: Stage) -> Manifest:
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": blueprint.owner.child_metadata(stage),
        "spec": {
            **_shards(blueprint, stage),
            "backoffLimit": blueprint.spec.backoff_limit,
            "podFailurePolicy": _FAILURE_POLICY,
            "template": pod_template(blueprint, ROLES[stage], _extras(blueprint, stage)),
        },
    }


def _shards(blueprint: Blueprint, stage: Stage) -> Manifest:
    if stage is not Stage.QUANTIZE or blueprint.spec.quantization is None:
        return {}
    pods = blueprint.spec.quantization.parallelism
    return {"completionMode": "Indexed", "completions": pods, "parallelism": pods}


def _extras(blueprint: Blueprint, stage: Stage) -> Extras:
    args = [stage.value, _DOCUMENT_PATH, "--outcome-file", "/dev/termination-log"]
    env: dict[str, Manifest] = {}
    if stage is Stage.CALIBRATE:
        args += ["--ray-address", ray_address(blueprint.owner)]
        # A retried driver may start before KubeRay has replaced the worker that was lost.
        args += ["--wait-for-nodes", "600"]
        # The driver joins as a node, so its mode must be the one that KubeRay gives the others.
        env = {NODE_IP_VARIABLE: POD_IP, "RAY_AUTH_MODE": {"value": "disabled"}}
    return Extras(
        pod={"restartPolicy": "Never"},
        container={"args": args},
        env=env,
        annotations={_DOCUMENT_ANNOTATION: _document(blueprint)},
        mounts=[annotation_as_file(_DOCUMENT_ANNOTATION, _DOCUMENT_PATH)],
    )


def _document(blueprint: Blueprint) -> str:
    spec = blueprint.spec.model_dump(mode="json", exclude={"pods"}, exclude_none=True)
    # Left to itself, `prepare` would find no GPU in its pod and plan for a CPU.
    if spec["engine"]["device"] == "auto":
        spec["engine"]["device"] = "cuda"
    metadata = {"name": blueprint.owner.name}
    return json.dumps(
        {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "metadata": metadata, "spec": spec}
    )
