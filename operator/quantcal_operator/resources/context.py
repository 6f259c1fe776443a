"""The inputs from which the manifests of one attempt at a stage are built."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quantcal_api.outcome import PlanSummary
from quantcal_api.pod_resources import topology_of
from quantcal_api.pods import Role
from quantcal_api.spec import Spec
from quantcal_api.stages import Stage, Topology
from quantcal_operator.common.labels import ATTEMPT_LABEL, SETTINGS_ANNOTATION, attempt_label
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.resources import queues
from quantcal_operator.resources.owner import Owner


@dataclass(frozen=True)
class AttemptContext:
    owner: Owner
    spec: Spec
    default_image: str
    stage: Stage
    job_labels: Mapping[str, str]
    plan: PlanSummary | None
    attempt: int = 1

    @property
    def attempt_label(self) -> str:
        return attempt_label(self.stage, self.attempt)

    @cached_property
    def topology(self) -> Topology:
        return topology_of(self.stage, self.spec, self.plan)

    @cached_property
    def settings_hash(self) -> str:
        """A hash of all that can be edited about the stage's pods, and of nothing else."""
        settings = [
            {
                "image": self.default_image,
                **self.spec.pods.for_role(role).model_dump(exclude_defaults=True),
                "queue": {} if self._follows_workers(role) else self.queue_labels(role),
                "rdma": role is self.topology.workers and self.spec.pods.rdma,
            }
            for role in self.topology.roles
        ]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

    def queue_labels(self, role: Role) -> dict[str, str]:
        own = queues.queue_labels(self.job_labels, self.spec, role)
        if self.topology.workers and self._follows_workers(role):
            # If the driver waited in Kueue, its cluster's GPUs would idle. KAI and Volcano put
            # every pod in some queue, and their default one may be closed or missing.
            return queues.without_kueue(self.queue_labels(self.topology.workers) | own)
        return own

    def _follows_workers(self, role: Role) -> bool:
        return role is Role.DRIVER and self.topology.workers is not None

    def resource_name(self, suffix: str) -> str:
        return self.owner.resource_name(f"{suffix}-{self.attempt}")

    def metadata(self, suffix: str, role: Role) -> Manifest:
        """Returns the metadata of the Job or the RayCluster whose pods have this role."""
        labels = self.queue_labels(role) | {ATTEMPT_LABEL: self.attempt_label}
        metadata = self.owner.resource_metadata(self.resource_name(suffix), labels)
        return metadata | {"annotations": {SETTINGS_ANNOTATION: self.settings_hash}}
