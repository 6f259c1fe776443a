"""Reconciles one job: it observes, decides, acts, and writes the status at most once."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Final

from pydantic import ValidationError

from quantcal_api.job import KIND
from quantcal_api.spec import Spec
from quantcal_api.status import Reason, Status
from quantcal_api.validation_errors import explain
from quantcal_operator.common.manifest import Manifest
from quantcal_operator.controller.client import ApiError, Client
from quantcal_operator.controller.metrics import Metrics
from quantcal_operator.controller.observe import Observer
from quantcal_operator.decide import attempts, gpu_release
from quantcal_operator.decide.conditions import Event, event_for, with_conditions
from quantcal_operator.decide.decision import Decision, decide, decide_invalid
from quantcal_operator.decide.diagnosis import Diagnosis
from quantcal_operator.decide.installation import Installation
from quantcal_operator.observed.state import Observed

log = logging.getLogger(__name__)

# These come from a quota, an admission policy or a pod setting, which the job's author can mend.
_REFUSALS: Final = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


def _now() -> datetime:
    # Kubernetes keeps every time in whole seconds.
    return datetime.now(UTC).replace(microsecond=0)


@dataclass(frozen=True)
class Reconciler:
    client: Client
    observer: Observer
    installation: Installation
    metrics: Metrics
    clock: Callable[[], datetime] = _now

    def reconcile(self, namespace: str, name: str) -> float | None:
        """Returns the seconds until the job should be reconciled again, or None for never."""
        with self.metrics.errors.count_exceptions():
            job = self.client.get(KIND, namespace, name)
            if job is None or "deletionTimestamp" in job["metadata"]:
                self.metrics.record(namespace, name, None, self.clock())
                return None
            observed = self.observer.observe(job, self.clock())
            decision = self._decide(job, observed)

            status = self._create(observed, decision)
            self._patch(observed, decision.patch)
            if status != observed.status and not self._write_status(job, observed, status):
                return 0
            self.metrics.record(namespace, name, status, observed.now)
            for resource in decision.delete:
                self.client.delete(resource.kind, namespace, resource.name)
            return decision.requeue_after

    def patch_before_exit(self, namespace: str, name: str) -> None:
        """Applies only the patches, so that a newly created driver frees its GPUs too."""
        if job := self.client.get(KIND, namespace, name):
            observed = self.observer.observe(job, self.clock())
            attempt = attempts.running_attempt(observed.status)
            self._patch(observed, gpu_release.patches(observed, attempt, deleting=()))

    def _decide(self, job: Manifest, observed: Observed) -> Decision:
        try:
            spec = Spec.model_validate(job["spec"])
        except ValidationError as error:
            return decide_invalid(observed, explain(error))
        return decide(observed, spec, self.installation)

    def _create(self, observed: Observed, decision: Decision) -> Status:
        """Creates the resources, and returns the status, amended if one of them was refused."""
        status = decision.status
        for resource in decision.create:
            try:
                self.client.create(resource)
            except ApiError as error:
                # An existing resource is this job's, since its name holds a digest of the UID.
                if error.code != HTTPStatus.CONFLICT:
                    refusal = _refused(resource, error)
                    return with_conditions(
                        status, status.phase, refusal, observed.generation, observed.now
                    )
        return status

    def _patch(self, observed: Observed, patches: Sequence[gpu_release.Patch]) -> None:
        owner = observed.owner
        for patch in patches:
            try:
                self.client.patch(patch.kind, owner.namespace, patch.name, patch.body)
            except ApiError as error:
                # The next reconcile retries. This one must still free GPUs and keep deadlines.
                job = f"{owner.namespace}/{owner.name}"
                log.warning(
                    "%s: %s was not patched: %s", job, patch.name, error, extra={"job": job}
                )

    def _write_status(self, job: Manifest, observed: Observed, status: Status) -> bool:
        """Returns False if the job was edited or deleted since it was read."""
        try:
            written = status.model_dump(mode="json", exclude_none=True)
            self.client.replace_status(job | {"status": written})
        except ApiError as error:
            if error.code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                return False
            raise
        self.metrics.time_stages(observed.status, status)
        if event := event_for(observed.status, status):
            self._record_event(observed, event)
        return True

    def _record_event(self, observed: Observed, event: Event) -> None:
        owner = observed.owner
        about = {"job": f"{owner.namespace}/{owner.name}", "reason": event.reason}
        log.info("%s: %s: %s", about["job"], event.reason, event.message, extra=about)
        time = observed.now.isoformat()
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
            self.client.create(manifest)
        except ApiError as error:
            # The status already says the same, so a lost event is not worth another reconcile.
            log.warning("%s: the event was not recorded: %s", about["job"], error, extra=about)


def _refused(resource: Manifest, error: ApiError) -> Diagnosis:
    if error.code == HTTPStatus.NOT_FOUND and resource["kind"] == "RayCluster":
        message = "This cluster has no ray.io/v1 RayCluster: install the KubeRay operator"
        return Diagnosis(Reason.KUBERAY_MISSING, message)
    # An admission webhook that is down gives a 500, and the job's author should hear of it too.
    if error.code in _REFUSALS or "webhook" in str(error):
        return Diagnosis(Reason.CREATION_REFUSED, str(error))
    raise error
