"""All that the children of one attempt are made from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quantcal_api.outcome import PlanSummary
from quantcal_api.pods import Role
from quantcal_api.shape import Shape, shape_of
from quantcal_api.spec import Spec
from quantcal_api.status import Stage
from quantcal_operator.children import queues
from quantcal_operator.children.identity import (
    ATTEMPT_LABEL,
    SETTINGS_ANNOTATION,
    Manifest,
    Owner,
    attempt_label,
)


@dataclass(frozen=True)
class Blueprint:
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
    def shape(self) -> Shape:
        return shape_of(self.stage, self.spec, self.plan)

    @cached_property
    def settings_hash(self) -> str:
        """Changes with whatever can be edited about the stage's pods, and with nothing else."""
        settings = [
            {
                "image": self.default_image,
                **self.spec.pods.for_role(role).model_dump(exclude_defaults=True),
                "queue": self.queue_labels(role),
                "rdma": role is self.shape.workers and self.spec.pods.rdma,
            }
            for role in self.shape.roles
        ]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]

    def queue_labels(self, role: Role) -> dict[str, str]:
        if role is Role.DRIVER and self.shape.workers:
            return {}  # While it waited its turn, the GPUs would already be held.
        return queues.queue_labels(self.job_labels, self.spec, role)

    def child_name(self, suffix: str) -> str:
        return self.owner.child_name(f"{suffix}-{self.attempt}")

    def metadata(self, suffix: str, role: Role) -> Manifest:
        """For the Job or the RayCluster whose pods have this role."""
        labels = self.queue_labels(role) | {ATTEMPT_LABEL: self.attempt_label}
        metadata = self.owner.child_metadata(self.child_name(suffix), labels)
        return metadata | {"annotations": {SETTINGS_ANNOTATION: self.settings_hash}}
