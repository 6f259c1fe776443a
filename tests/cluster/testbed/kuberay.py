"""KubeRay's own CRDs and operator. The operator runs beside the control plane, not in a pod."""

import json

import yaml

from . import client, credentials, daemons, install, network
from .paths import STATE

NAME = "kuberay"


def add():
    # Client-side apply would keep a copy of each CRD in an annotation, and they are too large.
    client.kubectl("apply", "--server-side", _crds())
    client.wait_for_crds(_crds())
    operator = install.kuberay() / "ray-operator"
    daemons.start(
        NAME,
        [*network.inside(), operator, "--enable-leader-election=false"],
        KUBECONFIG=str(credentials.kubeconfig("admin")),
    )
    daemons.wait_for(NAME, lambda: "Starting workers" in daemons.log_file(NAME).read_text())


def remove():
    daemons.stop(NAME)
    # `add` reads the log to learn when the operator is ready.
    daemons.log_file(NAME).write_text("")
    client.kubectl("delete", _crds())


def _crds():
    file = STATE / "kuberay-crds.json"
    if not file.exists():
        crds = [_read_crd(each) for each in sorted((install.kuberay() / "crds").iterdir())]
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": crds}))
    return f"--filename={file}"


def _read_crd(path):
    """Keeps only the schema of RayCluster v1, the one kind that quantcal creates.

    KubeRay's operator needs the other kinds to exist. Their schemas are megabytes, which the API
    server would take many seconds to compile and publish.
    """
    crd = yaml.load(path.read_text(), yaml.CSafeLoader)
    for version in crd["spec"]["versions"]:
        if (crd["spec"]["names"]["kind"], version["name"]) != ("RayCluster", "v1"):
            anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            version["schema"] = {"openAPIV3Schema": anything}
    return crd
