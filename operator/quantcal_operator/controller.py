"""One pass over one job: read it and its children, decide, act, and write the status once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Final

from pydantic import ValidationError

from quantcal_api.base import explain
from quantcal_api.job import KIND
from quantcal_api.spec import Spec
from quantcal_api.status import Reason, Status
from quantcal_operator.children.identity import UID_LABEL, Manifest, Owner
from quantcal_operator.diagnosis import Why
from quantcal_operator.kube import Kube, KubeError
from quantcal_operator.observed import Observed, Pod, RayCluster, StageJob
from quantcal_operator.reconcile import Create, Decision, Delete, reconcile, reject
from quantcal_operator.report import Event, event_for, report

log = logging.getLogger(__name__)

# A quota, an admission policy or an invalid pod setting: for the job's author to mend.
_REFUSALS: Final = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


def _now() -> datetime:
    # Whole seconds, like every other time in Kubernetes.
    return datetime.now(UTC).replace(microsecond=0)


@dataclass(frozen=True)
class Controller:
    kube: Kube
    worker_image: str
    clock: Callable[[], datetime] = _now

    def run_pass(self, namespace: str, name: str) -> float | None:
        """Returns the seconds until the next pass is due, if one is."""
        job = self.kube.get(KIND, namespace, name)
        if job is None or "deletionTimestamp" in job["metadata"]:
            return None
        seen = self._observe(job)
        try:
            spec = Spec.model_validate(job["spec"])
        except ValidationError as error:
            decision = reject(seen, explain(error))
        else:
            decision = reconcile(seen, spec, self.worker_image)

        status = self._act(seen, decision)
        if status == seen.status:
            return decision.recheck_seconds
        try:
            written = status.model_dump(mode="json", exclude_none=True)
            self.kube.replace_status(job | {"status": written})
        except KubeError as error:
            if error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return 0  # The job was edited or deleted during the pass.
            raise
        if event := event_for(seen.status, status):
            self._announce(seen, event)
        return decision.recheck_seconds

    def _observe(self, job: Manifest) -> Observed:
        """Reads from the API server: a cache could miss a child that the last pass made."""
        metadata = job["metadata"]
        owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
        # Pods last, so that the pods of a Job that has ended are seen with their outcomes.
        jobs, clusters, pods = (
            self.kube.find(kind, owner.namespace, UID_LABEL, owner.uid)
            for kind in ("Job", "RayCluster", "Pod")
        )
        return Observed(
            owner=owner,
            generation=metadata["generation"],
            status=Status.model_validate(job.get("status", {})),
            now=self.clock(),
            jobs={each.name: each for each in map(StageJob.parse, jobs)},
            cluster=next(map(RayCluster.parse, clusters), None),
            pods=tuple(map(Pod.parse, pods)),
        )

    def _act(self, seen: Observed, decision: Decision) -> Status:
        """Returns the decided status, amended if a child was refused."""
        status = decision.status
        for action in decision.actions:
            match action:
                case Delete(kind, name):
                    self.kube.delete(kind, seen.owner.namespace, name)
                case Create(manifest):
                    if refusal := self._create(manifest):
                        status = report(status, status.phase, refusal, seen.generation, seen.now)
        return status

    def _create(self, child: Manifest) -> Why | None:
        try:
            self.kube.create(child)
        except KubeError as error:
            if error.code == HTTPStatus.NOT_FOUND and child["kind"] == "RayCluster":
                message = "This cluster has no ray.io/v1 RayCluster: install the KubeRay operator"
                return Why(Reason.KUBERAY_MISSING, message)
            if error.code in _REFUSALS:
                return Why(Reason.CREATION_REFUSED, str(error))
            # A conflict means that another operator process, on its way out, was first.
            if error.code != HTTPStatus.CONFLICT:
                raise
        return None

    def _announce(self, seen: Observed, event: Event) -> None:
        owner = seen.owner
        log.info("%s/%s: %s: %s", owner.namespace, owner.name, event.reason, event.message)
        time = seen.now.isoformat()
        manifest = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{owner.name}-", "namespace": owner.namespace},
            "involvedObject": owner.reference | {"namespace": owner.namespace},
            "source": {"component": "quantcal-operator"},
            "firstTimestamp": time,
            "lastTimestamp": time,
            **event._asdict(),
        }
        try:
            self.kube.create(manifest)
        except KubeError as error:
            # The status already says the same, so a lost event is not worth another pass.
            log.warning("%s/%s: event not recorded: %s", owner.namespace, owner.name, error)
