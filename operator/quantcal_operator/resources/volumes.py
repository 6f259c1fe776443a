"""Builds a pod's volumes. Its root is read-only, so they are all the places that it can write."""

from dataclasses import dataclass
from typing import Final

from quantcal_api.locations import CLAIMS_DIR, split_claim
from quantcal_api.pods import Claim, Role
from quantcal_api.spec import Spec
from quantcal_operator.common.manifest import Manifest

HOME: Final = "/home/quantcal"
CACHE_DIR: Final = "/var/cache/quantcal"


@dataclass(frozen=True)
class Mount:
    name: str
    path: str
    source: Manifest
    read_only: bool = False
    sub_path: str = ""

    @property
    def for_pod(self) -> Manifest:
        return {"name": self.name, **self.source}

    @property
    def for_container(self) -> Manifest:
        mount = {"name": self.name, "mountPath": self.path, "readOnly": self.read_only}
        return mount | ({"subPath": self.sub_path} if self.sub_path else {})


SCRATCH: Final = (
    Mount("home", HOME, {"emptyDir": {}}),
    Mount("tmp", "/tmp", {"emptyDir": {}}),
    Mount("cache", CACHE_DIR, {"emptyDir": {}}),
    # A container's own 64 MiB is too little for NCCL, and for Ray's object store.
    Mount("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}),
)


def annotation_as_file(annotation: str, path: str) -> Mount:
    field = {"fieldPath": f"metadata.annotations['{annotation}']"}
    source = {"downwardAPI": {"items": [{"path": "file", "fieldRef": field}]}}
    return Mount(annotation.rpartition("/")[2], path, source, read_only=True, sub_path="file")


def claim_mounts(spec: Spec, role: Role) -> list[Mount]:
    """Mounts each claim once, and for writing only if one of its uses writes."""
    claims = spec.pods.for_role(role).claims
    if role is not Role.HEAD:
        claims = [*claims, *_named_claims(spec, role)]
    written = {claim.name for claim in claims if not claim.read_only}
    mounts = []
    for index, name in enumerate(sorted({claim.name for claim in claims})):
        read_only = name not in written
        source = {"persistentVolumeClaim": {"claimName": name, "readOnly": read_only}}
        mounts.append(Mount(f"claim-{index}", f"{CLAIMS_DIR}/{name}", source, read_only))
    return mounts


def _named_claims(spec: Spec, role: Role) -> list[Claim]:
    dataset = spec.dataset and spec.dataset.uri
    inputs = [spec.model.uri, spec.calibration.from_ or dataset]
    if role is Role.PREPARE and spec.verifies:
        inputs.append(spec.verification.dataset.uri or dataset)
    if role is Role.PREPARE:
        inputs.append(dataset)  # Refinement and the search read it beside reused statistics.
    if role in (Role.PREPARE, Role.VERIFY):
        inputs.append(spec.verification.task_path)
    outputs = [spec.output.uri, spec.output.calibration_uri, spec.output.model_uri]
    claims = [
        # The name is not validated, so a misspelt one shows as the scheduler's "not found".
        Claim.model_construct(name=place[0], read_only=uri not in outputs)
        for uri in inputs + outputs
        if uri and (place := split_claim(uri))
    ]
    if spec.model.cache_claim:
        claims.append(Claim(name=spec.model.cache_claim, read_only=role is not Role.PREPARE))
    return claims
