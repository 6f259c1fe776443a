"""A job and its children at one moment, reduced to what decisions rest on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from pydantic import ValidationError

from quantcal_api.outcome import ExitCode, Outcome
from quantcal_api.pods import Role
from quantcal_api.status import Status
from quantcal_operator.children.identity import ROLE_LABEL, Manifest, Owner

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Exit:
    code: int
    out_of_memory: bool = False
    outcome: Outcome | None = None

    @classmethod
    def parse(cls, terminated: Manifest) -> Self:
        try:
            outcome = Outcome.model_validate_json(terminated.get("message", ""))
        except ValidationError:
            outcome = None
        return cls(terminated["exitCode"], terminated.get("reason") == "OOMKilled", outcome)

    @property
    def is_final(self) -> bool:
        return self.code == ExitCode.FINAL


@dataclass(frozen=True)
class Pod:
    name: str
    role: str
    created: datetime
    phase: str
    deleted: bool = False
    unschedulable: str | None = None
    """The scheduler's message."""
    not_starting: str | None = None
    """The kubelet's message about a container that it cannot start."""
    eviction: str | None = None
    """The kubelet's message about a pod that it refused or threw out."""
    exit: Exit | None = None

    @classmethod
    def parse(cls, pod: Manifest) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        states = [container.get("state", {}) for container in containers]
        waits = (state["waiting"] for state in states if "waiting" in state)
        stuck = next((wait for wait in waits if wait.get("reason") not in _ORDINARY_WAITS), None)
        ended = (
            container["state"]["terminated"]
            for container in status.get("containerStatuses", [])
            if container["name"] == pod["spec"]["containers"][0]["name"]
            and "terminated" in container.get("state", {})
        )
        return cls(
            name=metadata["name"],
            role=metadata["labels"].get(ROLE_LABEL, ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            phase=status.get("phase", "Pending"),
            deleted="deletionTimestamp" in metadata,
            unschedulable=_condition_message(pod, "PodScheduled", "False"),
            not_starting=stuck and f"{stuck.get('reason')}: {stuck.get('message', '')}",
            eviction=status.get("message"),
            exit=next(map(Exit.parse, ended), None),
        )


@dataclass(frozen=True)
class StageJob:
    name: str
    complete: bool = False
    failure: str | None = None
    """The Job controller's message, once it has given up."""

    @classmethod
    def parse(cls, job: Manifest) -> Self:
        return cls(
            name=job["metadata"]["name"],
            complete=_condition_message(job, "Complete", "True") is not None,
            # This condition comes first. Failed follows only when every pod has stopped.
            failure=_condition_message(job, "FailureTarget", "True"),
        )

    @property
    def is_active(self) -> bool:
        return not self.complete and self.failure is None


@dataclass(frozen=True)
class RayCluster:
    name: str
    provisioned: bool = False
    refusal: str | None = None
    """Why KubeRay could not create a pod."""

    @classmethod
    def parse(cls, cluster: Manifest) -> Self:
        status = cluster.get("status", {})
        # KubeRay's condition covers only the pods that exist, which under a quota may be too few.
        pods_ready = _condition_message(cluster, "RayClusterProvisioned", "True") is not None
        missing = status.get("desiredWorkerReplicas", 1) - status.get("readyWorkerReplicas", 0)
        return cls(
            name=cluster["metadata"]["name"],
            provisioned=pods_ready and missing <= 0,
            refusal=_condition_message(cluster, "ReplicaFailure", "True"),
        )


@dataclass(frozen=True)
class Observed:
    owner: Owner
    generation: int
    status: Status
    now: datetime
    jobs: Mapping[str, StageJob] = field(default_factory=dict)
    """By name."""
    cluster: RayCluster | None = None
    pods: tuple[Pod, ...] = ()

    def pods_of(self, *roles: Role) -> list[Pod]:
        """Oldest first."""
        chosen = (pod for pod in self.pods if pod.role in roles)
        return sorted(chosen, key=lambda pod: (pod.created, pod.name))


def _condition_message(manifest: Manifest, kind: str, status: str) -> str | None:
    conditions: list[dict[str, Any]] = manifest.get("status", {}).get("conditions") or []
    for condition in conditions:
        if (condition["type"], condition["status"]) == (kind, status):
            return str(condition.get("message") or condition.get("reason", ""))
    return None
