"""Parses a batch Job, a RayCluster or a NetworkPolicy into the facts that decisions rest on."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Self

from quantcal_operator.common.labels import ATTEMPT_LABEL, SETTINGS_ANNOTATION
from quantcal_operator.common.manifest import Manifest, condition, condition_message


@dataclass(frozen=True)
class Workload:
    kind: ClassVar[str]

    name: str
    attempt: str
    settings_hash: str
    created: datetime
    deleted: bool
    suspended: bool
    """Whether a queue has suspended the workload. The operator never does."""
    lacks_pods: bool
    """Whether the workload's controller has yet to create some of its pods."""


@dataclass(frozen=True)
class StageJob(Workload):
    kind: ClassVar[str] = "Job"

    uid: str
    completions: int
    expires: bool
    """Whether Kubernetes deletes the Job soon after it has ended."""
    complete: bool
    failure: str | None
    """The Job controller's message, once it has given up."""

    @classmethod
    def parse(cls, job: Manifest) -> Self:
        status = job.get("status", {})
        pods = sum(status.get(state, 0) for state in ("active", "terminating", "succeeded"))
        return cls(
            **_shared_fields(job),
            uid=job["metadata"]["uid"],
            completions=job["spec"].get("completions", 1),
            expires="ttlSecondsAfterFinished" in job["spec"],
            lacks_pods=pods < job["spec"].get("parallelism", 1),
            complete=condition(job, "Complete", "True") is not None,
            # This condition comes first. Failed follows only when every pod has stopped.
            failure=condition_message(job, "FailureTarget", "True"),
        )

    @property
    def is_active(self) -> bool:
        return not self.complete and self.failure is None

    @property
    def reference(self) -> Manifest:
        return {"apiVersion": "batch/v1", "kind": self.kind, "name": self.name, "uid": self.uid}


@dataclass(frozen=True)
class RayCluster(Workload):
    kind: ClassVar[str] = "RayCluster"

    provisioned: bool
    refusal: str | None
    """Why KubeRay could not create a pod."""

    @classmethod
    def parse(cls, cluster: Manifest) -> Self:
        return cls(
            **_shared_fields(cluster),
            # KubeRay answers a cluster that it finds invalid with an event, and no status.
            lacks_pods=not cluster.get("status"),
            provisioned=condition(cluster, "RayClusterProvisioned", "True") is not None,
            refusal=condition_message(cluster, "ReplicaFailure", "True"),
        )


@dataclass(frozen=True)
class NetworkPolicy:
    kind: ClassVar[str] = "NetworkPolicy"

    name: str
    uid: str
    attempt: str
    owner_uids: tuple[str, ...]

    @classmethod
    def parse(cls, policy: Manifest) -> Self:
        metadata = policy["metadata"]
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            attempt=metadata["labels"].get(ATTEMPT_LABEL, ""),
            owner_uids=tuple(owner["uid"] for owner in metadata.get("ownerReferences", ())),
        )

    @property
    def reference(self) -> Manifest:
        version = "networking.k8s.io/v1"
        return {"apiVersion": version, "kind": self.kind, "name": self.name, "uid": self.uid}


def _shared_fields(workload: Manifest) -> dict[str, Any]:
    metadata = workload["metadata"]
    return {
        "name": metadata["name"],
        "attempt": metadata["labels"].get(ATTEMPT_LABEL, ""),
        "settings_hash": metadata.get("annotations", {}).get(SETTINGS_ANNOTATION, ""),
        "created": datetime.fromisoformat(metadata["creationTimestamp"]),
        "deleted": "deletionTimestamp" in metadata,
        "suspended": bool(workload["spec"].get("suspend")),
    }
