"""What the platform team chose when it installed the operator, and which jobs that forbids."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from quantcal_api.pods import Role
from quantcal_api.spec import Spec


@dataclass(frozen=True)
class Installation:
    worker_image: str
    namespace: str
    """The operator's own."""
    allowed_images: tuple[str, ...] = ()
    """Patterns. With none, any image is allowed."""
    allow_remote_code: bool = False
    allow_rdma: bool = False

    def objection(self, spec: Spec) -> str | None:
        if spec.model.trust_remote_code and not self.allow_remote_code:
            return "model.trustRemoteCode is not allowed here: see the chart's allowRemoteCode"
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
