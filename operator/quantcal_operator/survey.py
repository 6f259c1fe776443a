"""Gathers what is `observed` of a job: from the API server, and from its driver."""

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
from quantcal_api.status import Phase, Status
from quantcal_operator.children.identity import UID_LABEL, Manifest, Owner
from quantcal_operator.children.stage_job import PROGRESS_PORT
from quantcal_operator.decide.report import PROGRESS_SECONDS
from quantcal_operator.kube import Kube
from quantcal_operator.observed import Observed
from quantcal_operator.observed.pods import Pod
from quantcal_operator.observed.workloads import RayCluster, StageJob, Workload

log = logging.getLogger(__name__)

_PATIENCE: Final = timedelta(seconds=10)
"""How long a child may be silent before its events are read."""
_ANSWER_SECONDS: Final = 1
_ANSWER_BYTES: Final = 1024


def ask_driver(address: str, port: int = PROGRESS_PORT) -> Progress | None:
    """Progress is only shown, never acted on, so a driver that cannot be reached is no error."""
    try:
        with closing(http.client.HTTPConnection(address, port, _ANSWER_SECONDS)) as connection:
            connection.request("GET", PROGRESS_PATH)
            return Progress.model_validate_json(connection.getresponse().read(_ANSWER_BYTES))
    except (OSError, http.client.HTTPException, ValidationError) as error:
        log.debug("No progress from %s: %s", address, type(error).__name__)
        return None


@dataclass(frozen=True)
class Survey:
    kube: Kube
    ask_driver: Callable[[str], Progress | None] = ask_driver

    def observe(self, job: Manifest, now: datetime) -> Observed:
        """Reads from the API server: a cache could miss a child that the last pass made."""
        metadata = job["metadata"]
        owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
        # Pods last, so that the pods of a Job that has ended are seen with their outcomes.
        jobs, clusters, pods = (
            self.kube.find(kind, owner.namespace, UID_LABEL, owner.uid)
            for kind in ("Job", "RayCluster", "Pod")
        )
        seen = Observed(
            owner=owner,
            labels=metadata.get("labels", {}),
            generation=metadata["generation"],
            status=Status.model_validate(job.get("status", {})),
            now=now,
            jobs=tuple(map(StageJob.parse, jobs)),
            clusters=tuple(map(RayCluster.parse, clusters)),
            pods=tuple(map(Pod.parse, pods)),
        )
        return replace(seen, warnings=self._warnings(seen), progress=self._progress(seen))

    def _warnings(self, seen: Observed) -> dict[str, str]:
        """A quota that refuses a Job's pod, or a volume that fails to mount, is only an event."""
        podless = [each for each in seen.active_workloads if each.lacks_pods and not each.suspended]
        unstarted = [pod for pod in seen.pods if pod.is_being_set_up]
        # One pod is enough to explain the wait, and a cluster may have hundreds.
        silent: list[Workload | Pod] = [*podless, *unstarted[:1]]
        warnings = {}
        for child in silent:
            if child.created + _PATIENCE <= seen.now:
                events = self.kube.warnings_about(seen.owner.namespace, child.name)
                if events := [each for each in events if each["reason"] != "FailedScheduling"]:
                    latest = max(events, key=lambda event: event.get("lastTimestamp") or "")
                    warnings[child.name] = latest.get("message") or latest["reason"]
        return warnings

    def _progress(self, seen: Observed) -> Progress | None:
        if seen.status.phase is not Phase.CALIBRATING:
            return None
        # Each write of the status wakes another pass, which must not lead to a further write.
        shown = seen.status.progress
        if shown and (seen.now - shown.update_time).total_seconds() < PROGRESS_SECONDS:
            return None
        drivers = [pod for pod in seen.pods_of(Role.DRIVER) if pod.ready and not pod.deleted]
        return self.ask_driver(drivers[-1].ip) if drivers and drivers[-1].ip else None
