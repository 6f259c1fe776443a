"""The `quantcal-operator` command: kopf watches, and each change wakes the job it concerns."""

import argparse
import logging
from typing import Any, Final

import kopf

from quantcal_api.job import GROUP, PLURAL, VERSION
from quantcal_operator.children.identity import JOB_LABEL
from quantcal_operator.controller import Controller
from quantcal_operator.kube import connect
from quantcal_operator.wakeups import Wakeups

_CHILDREN: Final = (("batch", "v1", "jobs"), ("ray.io", "v1", "rayclusters"), ("", "v1", "pods"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs CalibrationJobs in every namespace.")
    parser.add_argument("--worker-image", required=True, help="for jobs that name no image")
    parser.add_argument("--health-port", type=int, default=8080, help="serves /healthz")
    options = parser.parse_args()

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("quantcal_operator").setLevel(logging.INFO)

    controller = Controller(connect(), options.worker_image)
    kopf.run(
        registry=_handlers(Wakeups(controller.run_pass)),
        settings=_settings(),
        clusterwide=True,
        standalone=True,
        liveness_endpoint=f"http://0.0.0.0:{options.health_port}/healthz",
    )


def _handlers(wakeups: Wakeups) -> kopf.OperatorRegistry:
    """Only event handlers: kopf's other kinds keep state on the object, or add a finalizer."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(meta: kopf.Meta, **_: Any) -> None:
        wakeups.wake(meta["namespace"], meta["name"])

    async def child_changed(meta: kopf.Meta, **_: Any) -> None:
        wakeups.wake(meta["namespace"], meta.labels[JOB_LABEL])

    for child in _CHILDREN:
        kopf.on.event(*child, labels={JOB_LABEL: kopf.PRESENT}, registry=registry)(child_changed)

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        await wakeups.stop()

    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # The controller writes its own events.
    settings.posting.enabled = False
    # Scanning needs the right to watch every CRD. Without it, a KubeRay that is installed later
    # goes unwatched until a restart, and its clusters are followed by their pods and by rechecks.
    settings.scanning.disabled = True
    for child in _CHILDREN:
        # Filtered by the server, so that the cluster's other pods are never sent here.
        settings.watching.label_selectors[child] = JOB_LABEL
    return settings
