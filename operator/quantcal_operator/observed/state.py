"""The observed state of a job: its status and its resources at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from quantcal_api.outcome import Accuracy, PlanSummary
from quantcal_api.pods import Role
from quantcal_api.progress import Progress
from quantcal_api.status import Status
from quantcal_operator.observed.pods import Pod, ReportedOutcome
from quantcal_operator.observed.workloads import NetworkPolicy, RayCluster, StageJob, Workload
from quantcal_operator.resources.owner import Owner

Deletable = Workload | Pod
"""A resource that the operator may delete."""


@dataclass(frozen=True)
class Observed:
    owner: Owner
    labels: Mapping[str, str]
    generation: int
    status: Status
    now: datetime
    jobs: tuple[StageJob, ...] = ()
    clusters: tuple[RayCluster, ...] = ()
    policies: tuple[NetworkPolicy, ...] = ()
    pods: tuple[Pod, ...] = ()
    warnings: Mapping[str, str] = field(default_factory=dict)
    """The latest warning event about each resource whose own status explains nothing, by name."""
    progress: Progress | None = None
    """The driver's progress, if it could be reached. Progress is shown, and decides nothing."""

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return *self.clusters, *self.jobs

    @property
    def active_workloads(self) -> tuple[Workload, ...]:
        return *self.clusters, *(job for job in self.jobs if job.is_active)

    @property
    def kept_pods(self) -> tuple[Pod, ...]:
        return tuple(pod for pod in self.pods if pod.kept and not pod.deleted)

    @property
    def settings_hash(self) -> str | None:
        """The hash of the pod settings that one attempt ran with, if a resource still has it."""
        resources: tuple[Workload | Pod, ...] = (*self.workloads, *self.kept_pods)
        return next((each.settings_hash for each in resources if each.settings_hash), None)

    @property
    def finished(self) -> bool:
        """Whether one attempt's Job has ended with all of its work done.

        The Job may have expired since, or have failed only because a sidecar was stopped.
        """
        if not self.jobs:
            return any(pod.succeeded for pod in self.kept_pods)
        (job,) = self.jobs
        shards = {pod.shard for pod in self.pods if pod.succeeded}
        return job.complete or (job.failure is not None and len(shards) >= job.completions)

    def of_attempt(self, attempt: str) -> Self:
        return replace(
            self,
            jobs=tuple(job for job in self.jobs if job.attempt == attempt),
            clusters=tuple(cluster for cluster in self.clusters if cluster.attempt == attempt),
            policies=tuple(policy for policy in self.policies if policy.attempt == attempt),
            pods=tuple(pod for pod in self.pods if pod.attempt == attempt),
        )

    def pods_of(self, *roles: Role) -> list[Pod]:
        """Returns the pods of these roles, oldest first."""
        chosen = (pod for pod in self.pods if pod.role in roles)
        return sorted(chosen, key=lambda pod: (pod.created, pod.name))

    @property
    def reported_plan(self) -> PlanSummary | None:
        return next((each.plan for each in self._outcomes(Role.PREPARE) if each.plan), None)

    @property
    def reported_accuracy(self) -> Accuracy | None:
        outcomes = reversed(self._outcomes(Role.VERIFY, Role.DRIVER))
        return next((each.accuracy for each in outcomes if each.accuracy), None)

    @property
    def progressed(self) -> bool:
        """Whether a driver that failed had stored any work, by its termination message."""
        return any(each.progressed for each in self._outcomes(Role.DRIVER))

    def _outcomes(self, *roles: Role) -> list[ReportedOutcome]:
        """Returns the outcomes in the termination messages of the pods of these roles."""
        return [pod.exit.outcome for pod in self.pods_of(*roles) if pod.exit and pod.exit.outcome]
