"""One pass over one job: read it and its children, decide, act, and write the status once."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Final

from pydantic import ValidationError

from quantcal_api.explaining import explain
from quantcal_api.job import KIND
from quantcal_api.spec import Spec
from quantcal_api.status import Reason, Status
from quantcal_operator.children.identity import Manifest
from quantcal_operator.decide.diagnosis import Why
from quantcal_operator.decide.installation import Installation
from quantcal_operator.decide.reconcile import Decision, reconcile, reject
from quantcal_operator.decide.report import Event, event_for, report
from quantcal_operator.kube import Kube, KubeError
from quantcal_operator.metrics import Metrics
from quantcal_operator.observed import Observed
from quantcal_operator.survey import Survey

log = logging.getLogger(__name__)

# A quota, an admission policy or an invalid pod setting: for the job's author to mend.
_REFUSALS: Final = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


def _now() -> datetime:
    # Whole seconds, like every other time in Kubernetes.
    return datetime.now(UTC).replace(microsecond=0)


@dataclass(frozen=True)
class Controller:
    kube: Kube
    survey: Survey
    installation: Installation
    metrics: Metrics
    clock: Callable[[], datetime] = _now

    def run_pass(self, namespace: str, name: str) -> float | None:
        """Returns the seconds until the next pass is due, if one is."""
        with self.metrics.errors.count_exceptions():
            job = self.kube.get(KIND, namespace, name)
            if job is None or "deletionTimestamp" in job["metadata"]:
                self.metrics.record(namespace, name, None, self.clock())
                return None
            seen = self.survey.observe(job, self.clock())
            decision = self._decide(job, seen)

            status = self._create(seen, decision)
            if status != seen.status and not self._write_status(job, seen, status):
                return 0
            self.metrics.record(namespace, name, status, seen.now)
            for child in decision.delete:
                self.kube.delete(child.kind, namespace, child.name)
            return decision.recheck_seconds

    def _decide(self, job: Manifest, seen: Observed) -> Decision:
        try:
            spec = Spec.model_validate(job["spec"])
        except ValidationError as error:
            return reject(seen, explain(error))
        return reconcile(seen, spec, self.installation)

    def _create(self, seen: Observed, decision: Decision) -> Status:
        """Returns the decided status, amended if a child was refused."""
        status = decision.status
        for child in decision.create:
            try:
                self.kube.create(child)
            except KubeError as error:
                # What is there already is ours: the name holds a digest of the job's UID.
                if error.code != HTTPStatus.CONFLICT:
                    refusal = _why_refused(child, error)
                    return report(status, status.phase, refusal, seen.generation, seen.now)
        return status

    def _write_status(self, job: Manifest, seen: Observed, status: Status) -> bool:
        """False if the job was edited or deleted during the pass."""
        try:
            written = status.model_dump(mode="json", exclude_none=True)
            self.kube.replace_status(job | {"status": written})
        except KubeError as error:
            if error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return False
            raise
        self.metrics.time_stages(seen.status, status)
        if event := event_for(seen.status, status):
            self._announce(seen, event)
        return True

    def _announce(self, seen: Observed, event: Event) -> None:
        owner = seen.owner
        about = {"job": f"{owner.namespace}/{owner.name}", "reason": event.reason}
        log.info("%s: %s: %s", about["job"], event.reason, event.message, extra=about)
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
            log.warning("%s: event not recorded: %s", about["job"], error, extra=about)


def _why_refused(child: Manifest, error: KubeError) -> Why:
    if error.code == HTTPStatus.NOT_FOUND and child["kind"] == "RayCluster":
        message = "This cluster has no ray.io/v1 RayCluster: install the KubeRay operator"
        return Why(Reason.KUBERAY_MISSING, message)
    # An admission webhook that is down gives a 500, and the job's author should hear of it too.
    if error.code in _REFUSALS or "webhook" in str(error):
        return Why(Reason.CREATION_REFUSED, str(error))
    raise error
