"""The `quantcal-operator` command. kopf watches the cluster, and changed jobs go to `workqueue`."""

import argparse
import asyncio
import logging
from typing import Any, Final

import kopf
import prometheus_client
from pythonjsonlogger.json import JsonFormatter

from quantcal_api.job import GROUP, PLURAL, VERSION
from quantcal_operator.common.labels import JOB_LABEL
from quantcal_operator.controller.client import connect
from quantcal_operator.controller.metrics import Metrics
from quantcal_operator.controller.observe import Observer
from quantcal_operator.controller.reconciler import Reconciler
from quantcal_operator.decide.installation import Installation
from quantcal_operator.main.workqueue import WorkQueue

_OWNED: Final = (("batch", "v1", "jobs"), ("ray.io", "v1", "rayclusters"), ("", "v1", "pods"))
_POD_CREATION_SECONDS: Final = 1
"""The time that the Job controller gets to create the pod of the operator's last Job."""


def main() -> None:
    options = _parser().parse_args()
    _start_logging(options.log_format)
    installation = Installation(
        worker_image=options.worker_image,
        namespace=options.own_namespace,
        allowed_images=tuple(options.allowed_image),
        allow_remote_code=options.allow_remote_code,
        allow_rdma=options.allow_rdma,
    )
    client = connect()
    reconciler = Reconciler(
        client, Observer(client), installation, Metrics(prometheus_client.REGISTRY)
    )
    prometheus_client.start_http_server(options.metrics_port)
    kopf.run(
        registry=_handlers(reconciler),
        settings=_settings(),
        namespaces=options.namespace,
        clusterwide=not options.namespace,
        # The chart runs one operator. Peering would add a write a minute, even at rest.
        standalone=True,
        liveness_endpoint=f"http://0.0.0.0:{options.health_port}/healthz",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs CalibrationJobs.")
    add = parser.add_argument
    add("--worker-image", required=True, help="the image for jobs that name none")
    add("--own-namespace", default="quantcal-system", help="the operator's own namespace")
    add("--namespace", action="append", default=[], help="a namespace to serve (default: all)")
    add("--allowed-image", action="append", default=[], help="a pattern of images (default: any)")
    add("--allow-remote-code", action="store_true", help="allow model.trustRemoteCode")
    add("--allow-rdma", action="store_true", help="allow pods.rdma")
    add("--log-format", choices=["json", "text"], default="json")
    add("--health-port", type=int, default=8080, help="the port of /healthz")
    add("--metrics-port", type=int, default=9090, help="the port of /metrics")
    return parser


def _start_logging(style: str) -> None:
    handler, line = logging.StreamHandler(), "%(asctime)s %(levelname)s %(name)s: %(message)s"
    names = {"asctime": "time", "levelname": "level", "name": "logger"}
    as_json = JsonFormatter(line, datefmt="%Y-%m-%dT%H:%M:%S%z", rename_fields=names)
    handler.setFormatter(as_json if style == "json" else logging.Formatter(line))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("quantcal_operator").setLevel(logging.INFO)


def _handlers(reconciler: Reconciler) -> kopf.OperatorRegistry:
    """Registers event handlers alone, since kopf's others store state or add a finalizer."""
    registry, queue = kopf.OperatorRegistry(), WorkQueue(reconciler.reconcile)
    kopf.on.login(registry=registry)(kopf.login_via_client)

    @kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)
    async def job_changed(meta: kopf.Meta, **_: Any) -> None:
        queue.add(meta["namespace"], meta["name"])

    async def resource_changed(meta: kopf.Meta, **_: Any) -> None:
        queue.add(meta["namespace"], meta.labels[JOB_LABEL])

    for resource in _OWNED:
        kopf.on.event(*resource, labels={JOB_LABEL: kopf.PRESENT}, registry=registry)(
            resource_changed
        )

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        if jobs := await queue.stop():
            await asyncio.sleep(_POD_CREATION_SECONDS)
        patches = (asyncio.to_thread(reconciler.patch_before_exit, *job) for job in jobs)
        await asyncio.gather(*patches, return_exceptions=True)

    return registry


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # The controller writes its own events.
    settings.posting.enabled = False
    # Scanning needs the right to watch every CRD. Without it, a KubeRay that is installed later
    # goes unwatched until a restart, and its clusters are followed by their pods and by requeues.
    settings.scanning.disabled = True
    for resource in _OWNED:
        # The server filters, so that the cluster's other pods are never sent here.
        settings.watching.label_selectors[resource] = JOB_LABEL
    return settings
