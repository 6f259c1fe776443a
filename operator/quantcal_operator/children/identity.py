"""How a job's children are named and labelled, so that each exists once and is found again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from quantcal_api.job import API_VERSION, GROUP, KIND

Manifest = dict[str, Any]

JOB_LABEL: Final = f"{GROUP}/job"
UID_LABEL: Final = f"{GROUP}/job-uid"
ROLE_LABEL: Final = f"{GROUP}/role"
ATTEMPT_LABEL: Final = f"{GROUP}/attempt"
SETTINGS_ANNOTATION: Final = f"{GROUP}/pod-settings"

# Leaves room for the digest and a suffix. Past 50 characters, KubeRay shortens a Secret's name.
_STEM_LENGTH: Final = 28


def attempt_label(stage: str, number: int) -> str:
    return f"{stage}-{number}"


@dataclass(frozen=True)
class Owner:
    """A CalibrationJob, as its children refer to it."""

    namespace: str
    name: str
    uid: str

    @property
    def labels(self) -> dict[str, str]:
        return {JOB_LABEL: self.name, UID_LABEL: self.uid}

    @property
    def reference(self) -> Manifest:
        return {
            "apiVersion": API_VERSION,
            "kind": KIND,
            "name": self.name,
            "uid": self.uid,
        }

    def child_name(self, suffix: str) -> str:
        """A DNS-1035 label that no other job has, not even an earlier one of the same name."""
        stem = self.name if self.name[0].isalpha() else f"job-{self.name}"
        stem = stem.replace(".", "-")[:_STEM_LENGTH].rstrip("-")
        digest = hashlib.sha256(self.uid.encode()).hexdigest()[:8]
        return f"{stem}-{digest}-{suffix}"

    def child_metadata(self, name: str, labels: Mapping[str, str]) -> Manifest:
        # The job's other labels stay behind: a GitOps tool would claim any child that bore them.
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": {**labels, **self.labels},
            "ownerReferences": [self.reference | {"controller": True}],
        }
