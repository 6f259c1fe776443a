"""Names and labels a job's resources, so that each exists once and is found again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from quantcal_api.job import API_VERSION, KIND
from quantcal_operator.common.labels import JOB_LABEL, UID_LABEL
from quantcal_operator.common.manifest import Manifest

# A digest and a suffix follow the stem, and KubeRay shortens a Secret's name past 50 characters.
_STEM_LENGTH: Final = 28


@dataclass(frozen=True)
class Owner:
    """A CalibrationJob, as its resources refer to it."""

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

    def resource_name(self, suffix: str) -> str:
        """Returns a DNS-1035 name that no other job has, even an earlier one of the same name."""
        stem = self.name if self.name[0].isalpha() else f"job-{self.name}"
        stem = stem.replace(".", "-")[:_STEM_LENGTH].rstrip("-")
        digest = hashlib.sha256(self.uid.encode()).hexdigest()[:8]
        return f"{stem}-{digest}-{suffix}"

    def resource_metadata(self, name: str, labels: Mapping[str, str]) -> Manifest:
        # The job's other labels are not copied, or a GitOps tool would adopt the resource.
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": {**labels, **self.labels},
            "ownerReferences": [self.reference | {"controller": True}],
        }
