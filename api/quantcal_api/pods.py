"""The settings of a job's pods, for all of them and for each role."""

from enum import StrEnum
from typing import Annotated, Any, Final, Literal, Self

from pydantic import Field, model_validator

from quantcal_api.base import ApiModel

Name = Annotated[str, Field(min_length=1, max_length=253)]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]

_LARGEST_ID: Final = 2**31 - 1


class Role(StrEnum):
    """The kinds of pod that a job has. Each is a field of `Pods`."""

    PREPARE = "prepare"
    HEAD = "head"
    CALIBRATE = "calibrate"
    DRIVER = "driver"
    MERGE = "merge"
    SEARCH = "search"
    QUANTIZE = "quantize"
    VERIFY = "verify"


class Reference(ApiModel):
    name: Name
    """The name of an object in the job's namespace."""


class KeyReference(Reference):
    key: Name
    """The key to read from the object."""


class EnvSource(ApiModel):
    secret_key_ref: KeyReference
    """A key of a Secret."""


class EnvVar(ApiModel):
    name: Name
    """The variable's name."""
    value: str | None = None
    """The variable's value. It is taken literally, so $(NAME) is not expanded."""
    value_from: EnvSource | None = None
    """The source of the variable's value, if `value` is not set."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.value is None) == (self.value_from is None):
            raise ValueError("set either value or valueFrom")
        return self


class Resources(ApiModel):
    requests: dict[str, int | str] = Field(default_factory=dict)
    """The amounts that the scheduler reserves."""
    limits: dict[str, int | str] = Field(default_factory=dict)
    """The amounts that the pod may not exceed."""


class Toleration(ApiModel):
    key: str | None = None
    """The taint's key. By default any key matches."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must match."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. By default any effect matches."""
    toleration_seconds: int | None = None
    """How long the pod stays after a NoExecute taint appears."""


class Claim(ApiModel):
    name: ObjectName
    """A PersistentVolumeClaim, mounted at /mnt/claims/NAME."""
    read_only: bool = True
    """Mounts the claim for reading only."""


class SecurityContext(ApiModel):
    run_as_user: int | None = Field(None, ge=1, le=_LARGEST_ID)
    """The user id. The default is the one that the platform assigns, or else the image's."""
    run_as_group: int | None = Field(None, ge=0, le=_LARGEST_ID)
    """The primary group id. The default is the user's own group."""
    fs_group: int | None = Field(None, ge=0, le=_LARGEST_ID)
    """The kubelet gives this group every file of a writable claim. Set it for a new volume that
    belongs to root, and not for one with other people's files."""
    supplemental_groups: list[Annotated[int, Field(ge=0, le=_LARGEST_ID)]] = Field(
        default_factory=list, max_length=64
    )
    """Further groups of the user, such as one that may write a shared claim. These change no file's
    ownership."""


class PodSettings(ApiModel):
    image: str | None = Field(None, min_length=1, max_length=1024)
    """The worker image. The default is the one that the operator was installed with."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The policy for pulling the image."""
    image_pull_secrets: list[Reference] = Field(default_factory=list, max_length=16)
    """Secrets for pulling the image."""
    service_account_name: Name | None = None
    """The account for workload identity. Its Kubernetes API token is never mounted."""
    security_context: SecurityContext = Field(default_factory=SecurityContext)
    """The user and the groups that the pod runs as. By default none is set."""
    resources: Resources = Field(default_factory=Resources)
    """The pod's CPU, memory and other resources. The GPUs that run the model come from
    tensorParallel."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the node must have."""
    tolerations: list[Toleration] = Field(default_factory=list, max_length=64)
    """Taints that the node may have."""
    affinity: dict[str, Any] = Field(default_factory=dict)
    """The pod's nodeAffinity, podAffinity and podAntiAffinity."""
    priority_class_name: Name | None = None
    """The pod's PriorityClass."""
    runtime_class_name: Name | None = None
    """The pod's RuntimeClass."""
    scheduler_name: Name | None = None
    """The scheduler that places the pod."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Further labels for the pod."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """Further annotations for the pod."""
    env: list[EnvVar] = Field(default_factory=list, max_length=128)
    """Further environment variables. They cannot replace HOME, the variables that join a pod to
    Ray, or those that turn telemetry off."""
    claims: list[Claim] = Field(default_factory=list, max_length=16)
    """Claims to mount besides those that the job's URIs name."""


class Pods(PodSettings):
    rdma: bool = False
    """Lets Ray's workers pin memory, as RDMA needs. They then run as root with IPC_LOCK, which Pod
    Security allows only at the level `privileged`."""
    prepare: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pod that checks the input and makes the plan."""
    head: PodSettings = Field(default_factory=PodSettings)
    """Settings for Ray's head, which has no GPU."""
    calibrate: PodSettings = Field(default_factory=PodSettings)
    """Settings for the Ray workers that hold calibration's GPUs."""
    driver: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pod that directs Ray's workers or judges stored measurements. It has no
    GPU."""
    merge: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pod that writes the calibration artifacts."""
    search: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pod that chooses each module's scheme. It has no GPU."""
    quantize: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pods that write the checkpoint. If they refine it on a GPU, these go on top
    of those of `calibrate`, but for its resources."""
    verify: PodSettings = Field(default_factory=PodSettings)
    """Settings for the pods that hold verification's GPUs. They go on top of those of
    `calibrate`."""

    def for_role(self, role: Role) -> PodSettings:
        """Returns the shared settings with the role's on top. Maps are merged, and lists joined."""
        settings = self.model_dump(include=set(PodSettings.model_fields), exclude_none=True)
        # Verification runs the model too, so it starts from the settings of calibration.
        for layer in (Role.CALIBRATE, role) if role is Role.VERIFY else (role,):
            settings = _overlay(settings, getattr(self, layer).model_dump(exclude_none=True))
        return PodSettings.model_validate(settings)

    def with_quantize_beside_calibrate(self) -> "Pods":
        """Sends the quantize pods to calibration's nodes and queue, with their own resources."""
        placed = self.calibrate.model_dump(exclude={"resources"}, exclude_none=True)
        own = _overlay(placed, self.quantize.model_dump(exclude_none=True))
        return self.replace(quantize=PodSettings.model_validate(own))


def _overlay(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _overlay(below.get(key), value) for key, value in above.items()}
    if isinstance(below, list) and isinstance(above, list):
        return below + above
    return above
