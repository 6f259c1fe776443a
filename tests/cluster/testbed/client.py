"""Commands that run in the cluster's network, as its administrator."""

import contextlib
import http.client
import json
import os
import socket
from http import HTTPStatus
from urllib.parse import quote

from tests.support import commands

from . import credentials, daemons, network
from .paths import BIN, STATE

_SOCKET = STATE / "api.sock"
_API_OF = {
    **dict.fromkeys(["events", "namespaces", "nodes", "persistentvolumeclaims"], "/api/v1"),
    **dict.fromkeys(["pods", "serviceaccounts", "services"], "/api/v1"),
    "calibrationjobs": "/apis/quantcal.dev/v1alpha1",
    "customresourcedefinitions": "/apis/apiextensions.k8s.io/v1",
    "jobs": "/apis/batch/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "rayclusters": "/apis/ray.io/v1",
    **dict.fromkeys(["clusterqueues", "workloads"], "/apis/kueue.x-k8s.io/v1beta2"),
}
"""The kinds that `get` and `items` read."""


def environment():
    """The caller's environment, pointed at the cluster and away from any proxy."""
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return inherited | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "KUBECONFIG": str(credentials.kubeconfig("admin")),
        "GOGC": "300",
        "KUBECACHEDIR": str(STATE / "kubectl"),
        **{f"HELM_{kind}_HOME": str(STATE / "helm") for kind in ("CACHE", "CONFIG", "DATA")},
    }


def run(argv, *, env=None, **options):
    """Run `argv` with `env` added to its environment. Options: `check`, `stdin`, `timeout`."""
    return commands.run([*network.inside(), *argv], env=environment() | (env or {}), **options)


def kubectl(*args, **options):
    return run(["kubectl", *args], **options)


def helm(*args, **options):
    return run(["helm", *args], **options)


def apply(objects, namespace=None):
    """Apply one object or a list of them, refusing unknown fields."""
    items = [objects] if isinstance(objects, dict) else list(objects)
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    kubectl("apply", "--validate=strict", "--filename=-", *_within(namespace), stdin=manifest)


def dry_run(manifest, *flags, **options):
    """Ask the API server to create an object, or the text of one, and to store nothing."""
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    create = ["create", "--dry-run=server", "--validate=strict", "--filename=-"]
    return kubectl(*create, *flags, stdin=text, **options)


def get(kind, name, namespace=None):
    """Returns one object as parsed JSON, or None if it does not exist."""
    return _read(f"{_collection(kind, namespace)}/{name}")


def items(kind, namespace=None, selector=""):
    """Returns the objects of a kind that match a label selector, as parsed JSON."""
    return _read(f"{_collection(kind, namespace)}?labelSelector={quote(selector)}")["items"]


def wait_for_crds(files):
    """Asks again, because `kubectl wait` fails on a CRD that has no conditions yet."""
    commands.wait_until(lambda: kubectl("wait", "--for=condition=Established", files), "the CRDs")


def start_proxy():
    """Serves the API on a socket, because polling through kubectl would take half a core."""
    proxy = [*network.inside(), "kubectl", "proxy", f"--unix-socket={_SOCKET}"]
    daemons.start("kubectl-proxy", proxy, KUBECONFIG=str(credentials.kubeconfig("admin")))
    daemons.wait_for("kubectl-proxy", _SOCKET.exists)


def _collection(kind, namespace):
    plural = kind if kind in _API_OF else f"{kind}s"
    within = f"/namespaces/{namespace}" if namespace else ""
    return f"{_API_OF[plural]}{within}/{plural}"


def _read(path):
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(_SOCKET))
        connection.request("GET", path)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status == HTTPStatus.NOT_FOUND:
        return None
    if response.status != HTTPStatus.OK:
        raise commands.CommandError(response.status, ["GET", path], text)
    return json.loads(text)


def _within(namespace):
    return [f"--namespace={namespace}"] if namespace else []
