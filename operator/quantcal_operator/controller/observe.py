"""Reads a job's observed state from the API server, and its progress from its driver."""

import http.client
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Final

from pydantic import ValidationError

from quantcal_api.pods import Role
from quantcal_api.progress import PROGRESS_PATH, Progress
from quantcal_api.stages import Phase
from quantcal_api.status import Status
from quantcal_operator.common.labels import UID_LABEL
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.controller.client import Client
from quantcal_operator.decide.conditions import PROGRESS_SECONDS
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.state import Observed
from quantcal_operator.observed.workloads import NetworkPolicy, RayCluster, StageJob, Workload
from quantcal_operator.resources.owner import Owner
from quantcal_operator.resources.stage_job import PROGRESS_PORT

log = logging.getLogger(__name__)

_EVENTS_AFTER: Final = timedelta(seconds=10)
"""How old a resource that has not started must be before its events are read."""
_ANSWER_SECONDS: Final = 1
_ANSWER_BYTES: Final = 4096


def ask_driver(address: str, port: int = PROGRESS_PORT) -> Progress | None:
    """Returns the driver's progress. That is only shown, so an unreachable driver is no error."""
    try:
        with closing(http.client.HTTPConnection(address, port, _ANSWER_SECONDS)) as connection:
            connection.request("GET", PROGRESS_PATH)
            answer = connection.getresponse().read(_ANSWER_BYTES)
            # A newer worker may say more.
            return Progress.model_validate_json(answer, extra="ignore")
    except (OSError, http.client.HTTPException, ValidationError) as error:
        log.debug("The driver at %s gave no progress: %s", address, type(error).__name__)
        return None


@dataclass(frozen=True)
class Observer:
    client: Client
    ask_driver: Callable[[str], Progress | None] = ask_driver

    def observe(self, job: Manifest, now: datetime) -> Observed:
        """Reads from the API server, because a cache could miss a resource that was just made."""
        metadata = job["metadata"]
        owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
        # Pods are read last, so that those of a Job that has ended show their outcomes.
        jobs, clusters, policies, pods = (
            self.client.find(kind, owner.namespace, UID_LABEL, owner.uid)
            for kind in ("Job", "RayCluster", "NetworkPolicy", "Pod")
        )
        observed = Observed(
            owner=owner,
            labels=metadata.get("labels", {}),
            generation=metadata["generation"],
            status=Status.model_validate(job.get("status", {})),
            now=now,
            jobs=tuple(map(StageJob.parse, jobs)),
            clusters=tuple(map(RayCluster.parse, clusters)),
            policies=tuple(map(NetworkPolicy.parse, policies)),
            pods=tuple(map(Pod.parse, pods)),
        )
        return replace(
            observed, warnings=self._warnings(observed), progress=self._progress(observed)
        )

    def _warnings(self, observed: Observed) -> dict[str, str]:
        """Reads events, which alone show a quota that refuses a pod or a mount that fails."""
        podless = [
            each for each in observed.active_workloads if each.lacks_pods and not each.suspended
        ]
        unstarted = [pod for pod in observed.pods if pod.is_being_set_up]
        # One pod is enough to explain the wait, and a cluster may have hundreds.
        silent: list[Workload | Pod] = [*podless, *unstarted[:1]]
        warnings = {}
        for resource in silent:
            if resource.created + _EVENTS_AFTER <= observed.now:
                events = self.client.warnings_about(observed.owner.namespace, resource.name)
                if events := [each for each in events if _explains_wait(resource, each["reason"])]:
                    latest = max(events, key=lambda event: event.get("lastTimestamp") or "")
                    warnings[resource.name] = latest.get("message") or latest["reason"]
        return warnings

    def _progress(self, observed: Observed) -> Progress | None:
        if observed.status.phase is not Phase.CALIBRATING:
            return None
        # Each write of the status triggers a reconcile, which must not lead to another write.
        shown = observed.status.progress
        if shown and (observed.now - shown.update_time).total_seconds() < PROGRESS_SECONDS:
            return None
        drivers = [pod for pod in observed.pods_of(Role.DRIVER) if pod.ready and not pod.deleted]
        return self.ask_driver(drivers[-1].ip) if drivers and drivers[-1].ip else None


def _explains_wait(resource: Workload | Pod, reason: str) -> bool:
    # A Job also warns of its own end, as it does when a finished stage's sidecar is stopped.
    if isinstance(resource, StageJob):
        return reason == "FailedCreate"
    return reason != "FailedScheduling"
