"""Parses a pod's manifest into the facts that decisions rest on."""

from dataclasses import dataclass
from datetime import datetime
from typing import ClassVar, Final, Self

from pydantic import ValidationError

from quantcal_api.base import ApiModel
from quantcal_api.job import KIND
from quantcal_api.outcome import ExitCode, Outcome
from quantcal_api.pod_resources import GPU
from quantcal_operator.common.labels import (
    ATTEMPT_LABEL,
    CONTAINER,
    ROLE_LABEL,
    SETTINGS_ANNOTATION,
)
from quantcal_operator.common.manifest import Manifest, condition, condition_message
from quantcal_operator.resources.queues import waits_for_a_gang

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_INDEX_ANNOTATION: Final = "batch.kubernetes.io/job-completion-index"

STOP_AT_ONCE: Final = {"activeDeadlineSeconds": 1}
"""The fields of a pod's spec that make the kubelet stop it. The pod and its logs stay."""


class ReportedFailure(ApiModel):
    cause: str
    """A newer worker may give a cause that `Cause` lacks."""
    message: str


class ReportedOutcome(Outcome):
    """An outcome as any version of the worker may have written it."""

    failure: ReportedFailure | None = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Exit:
    code: int
    out_of_memory: bool = False
    outcome: ReportedOutcome | None = None
    time: datetime | None = None

    @classmethod
    def parse(cls, terminated: Manifest) -> Self:
        try:
            outcome = ReportedOutcome.model_validate_json(
                terminated.get("message", ""), extra="ignore"
            )
        except ValidationError:
            outcome = None
        killed, time = terminated.get("reason") == "OOMKilled", terminated.get("finishedAt")
        return cls(terminated["exitCode"], killed, outcome, time and datetime.fromisoformat(time))

    @property
    def is_final(self) -> bool:
        return self.code in (ExitCode.FINAL, ExitCode.REJECTED, ExitCode.NEXT_ROUND)


@dataclass(frozen=True)
class Pod:
    kind: ClassVar[str] = "Pod"

    name: str
    owners: tuple[Manifest, ...]
    shard: str | None
    """The pod's index in an Indexed Job."""
    role: str
    attempt: str
    settings_hash: str
    """The hash of the attempt's pod settings. Only a driver's pod has one."""
    created: datetime
    phase: str
    ip: str | None
    placed: bool
    ready: bool
    gpus: int
    """The GPUs that the pod holds now."""
    gone_by: datetime | None
    """The end of the pod's grace period, once it has been deleted."""
    disrupted: bool
    """Whether the pod was preempted or drained, or its node shut down or stopped answering."""
    evicted: bool
    """Whether the kubelet evicted the pod for its use of memory or disk, which would recur."""
    node_lost: bool
    gated: bool
    in_a_gang: bool
    unschedulable: str | None
    """The scheduler's message about a pod that it cannot place."""
    not_starting: str | None
    """The kubelet's message about a container that it cannot start."""
    eviction: str | None
    """The kubelet's message about a pod that it refused or evicted."""
    exit: Exit | None
    """How the worker container last ended, even if it has been restarted since."""
    runs_once: bool
    """Whether the containers are never restarted, as in a Job's pod but not in Ray's pods."""
    lingers: bool
    """Whether the worker container has ended for good while a sidecar keeps the pod running."""

    @classmethod
    def parse(cls, pod: Manifest) -> Self:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        phase, placed = status.get("phase", "Pending"), "nodeName" in spec
        resources = _worker_container(spec["containers"]).get("resources", {})
        limit = resources.get("limits", {}).get(GPU, 0)
        runs_once, stopped = spec.get("restartPolicy") == "Never", _was_stopped(spec)
        gone_by, node_lost = metadata.get("deletionTimestamp"), _is_on_a_lost_node(pod)
        return cls(
            name=metadata["name"],
            owners=tuple(metadata.get("ownerReferences", ())),
            shard=metadata.get("annotations", {}).get(_INDEX_ANNOTATION),
            role=metadata["labels"].get(ROLE_LABEL, ""),
            attempt=metadata["labels"].get(ATTEMPT_LABEL, ""),
            settings_hash=metadata.get("annotations", {}).get(SETTINGS_ANNOTATION, ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            phase=phase,
            ip=status.get("podIP"),
            placed=placed,
            ready=condition(pod, "Ready", "True") is not None,
            gpus=int(limit) if placed and phase in ("Pending", "Running") else 0,
            gone_by=gone_by and datetime.fromisoformat(gone_by),
            disrupted=node_lost or _is_disrupted(pod),
            evicted=status.get("reason") == "Evicted",
            node_lost=node_lost,
            gated=bool(spec.get("schedulingGates")),
            in_a_gang=waits_for_a_gang(pod),
            unschedulable=condition_message(pod, "PodScheduled", "False"),
            not_starting=_why_not_starting(status),
            eviction=None if stopped else status.get("message"),
            exit=Exit.parse(ended) if (ended := _last_termination(pod)) else None,
            runs_once=runs_once,
            lingers=runs_once and not stopped and _sidecar_outlives_worker(status),
        )

    @property
    def kept(self) -> bool:
        """Whether the CalibrationJob owns the pod too, so that the pod outlives its Job."""
        return any(owner["kind"] == KIND for owner in self.owners)

    @property
    def succeeded(self) -> bool:
        """Whether the worker container has done its work, whatever has become of a sidecar."""
        return self.runs_once and self.exit is not None and self.exit.code == ExitCode.DONE

    @property
    def deleted(self) -> bool:
        return self.gone_by is not None

    @property
    def is_live(self) -> bool:
        return self.phase in ("Pending", "Running")

    @property
    def is_being_set_up(self) -> bool:
        return self.phase == "Pending" and self.placed and not (self.not_starting or self.deleted)

    @property
    def crashed(self) -> bool:
        """Whether the pod failed by itself, and was not deleted or disrupted."""
        ended = self.exit is not None or not self.is_live
        return ended and not (self.succeeded or self.deleted or self.disrupted)


def _worker_container(containers: list[Manifest]) -> Manifest:
    """Finds quantcal's entry in a list of containers, or of their statuses."""
    return next((each for each in containers if each["name"] == CONTAINER), {})


def _was_stopped(spec: Manifest) -> bool:
    return STOP_AT_ONCE.items() <= spec.items()


def _sidecar_outlives_worker(status: Manifest) -> bool:
    """Ignores native sidecars, which the kubelet stops by itself."""
    containers = status.get("containerStatuses", [])
    ended = [each["name"] for each in containers if "terminated" in each.get("state", {})]
    is_live = status.get("phase") in ("Pending", "Running")
    return is_live and CONTAINER in ended and len(ended) < len(containers)


def _is_disrupted(pod: Manifest) -> bool:
    reason = pod.get("status", {}).get("reason")
    # The runtime gives this reason for a container whose node was restarted.
    rebooted = (_last_termination(pod) or {}).get("reason") == "Unknown"
    marked = condition(pod, "DisruptionTarget", "True") is not None and reason != "Evicted"
    return marked or rebooted or reason == "NodeShutdown"


def _is_on_a_lost_node(pod: Manifest) -> bool:
    """Detects the node controller, which clears Ready alone. A kubelet clears ContainersReady."""
    unready = condition(pod, "Ready", "False")
    if unready is None or unready.get("reason") == "ReadinessGatesNotReady":
        return False
    return condition(pod, "ContainersReady", "True") is not None


def _why_not_starting(status: Manifest) -> str | None:
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        wait = container.get("state", {}).get("waiting")
        if wait and wait.get("reason") not in _ORDINARY_WAITS:
            return f"{wait.get('reason')}: {wait.get('message', '')}"
    return None


def _last_termination(pod: Manifest) -> Manifest | None:
    container = _worker_container(pod.get("status", {}).get("containerStatuses", []))
    for state in (container.get("state", {}), container.get("lastState", {})):
        if "terminated" in state:
            return dict(state["terminated"])
    return None
