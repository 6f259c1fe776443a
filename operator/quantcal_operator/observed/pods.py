"""A pod, reduced to what decisions rest on."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pydantic import ValidationError

from quantcal_api.outcome import ExitCode, Outcome
from quantcal_api.shape import GPU
from quantcal_operator.children.identity import ATTEMPT_LABEL, ROLE_LABEL, Manifest
from quantcal_operator.children.queues import waits_for_a_gang
from quantcal_operator.observed.conditions import condition, condition_message

_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Exit:
    code: int
    out_of_memory: bool = False
    outcome: Outcome | None = None
    time: datetime | None = None

    @classmethod
    def parse(cls, terminated: Manifest) -> Self:
        try:
            outcome = Outcome.model_validate_json(terminated.get("message", ""))
        except ValidationError:
            outcome = None
        killed, time = terminated.get("reason") == "OOMKilled", terminated.get("finishedAt")
        return cls(terminated["exitCode"], killed, outcome, time and datetime.fromisoformat(time))

    @property
    def is_final(self) -> bool:
        return self.code in (ExitCode.FINAL, ExitCode.REJECTED)


@dataclass(frozen=True)
class Pod:
    name: str
    role: str
    attempt: str
    created: datetime
    phase: str
    ip: str | None
    placed: bool
    ready: bool
    gpus: int
    """How many it keeps from other pods."""
    gone_by: datetime | None
    """The end of its grace period, once it has been deleted."""
    disrupted: bool
    """Preempted, drained, or on a node that has shut down or stopped answering."""
    evicted: bool
    """Thrown out for the memory or the disk that it took, which it would take again."""
    node_lost: bool
    gated: bool
    in_a_gang: bool
    unschedulable: str | None
    """The scheduler's message."""
    not_starting: str | None
    """The kubelet's message about a container that it cannot start."""
    eviction: str | None
    """The kubelet's message about a pod that it refused or threw out."""
    exit: Exit | None
    """How the container last ended, even if it has been restarted since."""

    @classmethod
    def parse(cls, pod: Manifest) -> Self:
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        phase, placed = status.get("phase", "Pending"), "nodeName" in spec
        limit = spec["containers"][0].get("resources", {}).get("limits", {}).get(GPU, 0)
        gone_by, node_lost = metadata.get("deletionTimestamp"), _is_on_a_lost_node(pod)
        return cls(
            name=metadata["name"],
            role=metadata["labels"].get(ROLE_LABEL, ""),
            attempt=metadata["labels"].get(ATTEMPT_LABEL, ""),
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
            eviction=status.get("message"),
            exit=Exit.parse(ended) if (ended := _last_termination(pod)) else None,
        )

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
        """Whether it ended of its own accord, rather than by someone's decision."""
        ended = self.exit is not None or not self.is_live
        return ended and not self.deleted and not self.disrupted


def _is_disrupted(pod: Manifest) -> bool:
    reason = pod.get("status", {}).get("reason")
    # The runtime's word for a container whose node was restarted under it.
    rebooted = (_last_termination(pod) or {}).get("reason") == "Unknown"
    marked = condition(pod, "DisruptionTarget", "True") is not None and reason != "Evicted"
    return marked or rebooted or reason == "NodeShutdown"


def _is_on_a_lost_node(pod: Manifest) -> bool:
    """The node controller clears Ready alone. A kubelet would clear ContainersReady with it."""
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
    for container in pod.get("status", {}).get("containerStatuses", []):
        if container["name"] == pod["spec"]["containers"][0]["name"]:
            for state in (container.get("state", {}), container.get("lastState", {})):
                if "terminated" in state:
                    return dict(state["terminated"])
    return None
