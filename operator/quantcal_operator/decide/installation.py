"""The settings that the operator was installed with, and the jobs that they forbid."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from quantcal_api.pods import Role
from quantcal_api.spec import Spec


@dataclass(frozen=True)
class Installation:
    worker_image: str
    namespace: str
    """The operator's own namespace."""
    allowed_images: tuple[str, ...] = ()
    """Shell-style patterns of the images that a job may name. With none, any is allowed."""
    allow_remote_code: bool = False
    allow_rdma: bool = False

    def violation(self, spec: Spec) -> str | None:
        """Returns a message that names what the spec asks for and may not have, if anything."""
        if spec.model.trust_remote_code and not self.allow_remote_code:
            return "model.trustRemoteCode is not allowed here: see the chart's allowRemoteCode"
        if spec.verification.trust_task_code and not self.allow_remote_code:
            return "verification.trustTaskCode is not allowed here: see the chart's allowRemoteCode"
        if spec.pods.rdma and not self.allow_rdma:
            return "pods.rdma is not allowed here: see the chart's allowRdma"
        for role in Role if self.allowed_images else ():
            image = spec.pods.for_role(role).image
            if image and not self._allows(image):
                patterns = ", ".join(self.allowed_images)
                return f"The image {image} is not among the chart's allowedImages: {patterns}"
        return None

    def _allows(self, image: str) -> bool:
        if image == self.worker_image:
            return True
        return any(fnmatchcase(image, pattern) for pattern in self.allowed_images)
