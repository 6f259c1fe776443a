"""Commands that run in the cluster's network, as its administrator."""

import json
import os

from tests.support import commands

from . import credentials, network
from .paths import BIN, STATE


def environment():
    """The caller's environment, pointed at the cluster and away from any proxy."""
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return inherited | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "KUBECONFIG": str(credentials.kubeconfig("admin")),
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
    """One object as parsed JSON, or None if it does not exist."""
    found = kubectl("get", kind, name, "--output=json", "--ignore-not-found", *_within(namespace))
    return json.loads(found.stdout) if found.stdout else None


def items(kind, namespace=None, selector=""):
    """The objects of a kind that match a label selector, as parsed JSON."""
    found = kubectl("get", kind, "--output=json", f"--selector={selector}", *_within(namespace))
    return json.loads(found.stdout)["items"]


def _within(namespace):
    return [f"--namespace={namespace}"] if namespace else []
