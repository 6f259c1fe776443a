"""Kueue's own CRDs, webhooks and manager. The manager runs beside the control plane, not in a pod.

Only batch Jobs and RayClusters that carry the queue's label are managed.
"""

import base64
import json
import shutil

import yaml

from tests.support.commands import wait_until

from . import client, credentials, daemons, install, network
from .paths import STATE

NAME = "kueue"
QUEUE = "testbed"
FOLDER = STATE / NAME
WEBHOOK_PORT = 9443

_GROUP = "kueue.x-k8s.io"
_WEBHOOK_KINDS = "mutatingwebhookconfiguration,validatingwebhookconfiguration"


def add():
    client.kubectl("apply", "--server-side", _crds())
    client.kubectl("wait", "--for=condition=Established", "--timeout=120s", _crds())
    _start_manager()
    client.apply(_webhooks())
    # The flavor passes through a webhook, so this succeeds only once the manager answers.
    daemons.wait_for(NAME, lambda: client.apply(_object("ResourceFlavor", {})) or True)


def remove():
    client.kubectl("delete", _WEBHOOK_KINDS, NAME, "--ignore-not-found")
    daemons.stop(NAME)
    # With the manager gone, nobody else would take off its finalizers.
    patch = ["--type=merge", '--patch={"metadata": {"finalizers": null}}', "--filename=-"]
    kinds = ",".join(f"{kind}.{_GROUP}" for kind in ("workload", "clusterqueue", "resourceflavor"))
    found = client.kubectl("get", kinds, "--all-namespaces", "--output=json", check=False).stdout
    if found and json.loads(found)["items"]:
        client.kubectl("patch", *patch, stdin=found, check=False)
    client.kubectl("delete", _crds(), "--ignore-not-found", "--timeout=60s")


def queue(namespace, *, gpus=8, held=False):
    """Make or change the one queue, and return the label that puts a workload into it.

    A held queue admits nothing, and leaves alone what it has admitted.
    """
    quotas = {"cpu": 1000, "memory": "1Ti", "ephemeral-storage": "1Ti", "nvidia.com/gpu": gpus}
    resources = [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]
    group = {"coveredResources": list(quotas), "flavors": [{"name": QUEUE, "resources": resources}]}
    policy = "Hold" if held else "None"
    shared = {"namespaceSelector": {}, "resourceGroups": [group], "stopPolicy": policy}
    client.apply(_object("ClusterQueue", shared))
    client.apply(_object("LocalQueue", {"clusterQueue": QUEUE}), namespace)

    def settled():
        conditions = client.get("clusterqueue", QUEUE).get("status", {}).get("conditions", [])
        return ("Active", str(not held)) in [(each["type"], each["status"]) for each in conditions]

    wait_until(settled, "Kueue to take up the queue")
    return {f"{_GROUP}/queue-name": QUEUE}


def _start_manager():
    # The API server's certificate is for the hub's address, so it serves the webhooks too.
    certificates = FOLDER / "etc/kueue/metrics/certs"
    certificates.mkdir(parents=True, exist_ok=True)
    shutil.copy(credentials.certificate("apiserver"), certificates / "tls.crt")
    shutil.copy(credentials.key("apiserver"), certificates / "tls.key")
    config = {
        "apiVersion": f"config.{_GROUP}/v1beta2",
        "kind": "Configuration",
        "namespace": "kube-system",
        "health": {"healthProbeBindAddress": "0"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"port": WEBHOOK_PORT, "certDir": str(certificates)},
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "featureGates": {"VisibilityOnDemand": False},
        "integrations": {"frameworks": ["batch/job", "ray.io/raycluster"]},
    }
    (FOLDER / "config.json").write_text(json.dumps(config))
    # Kueue reads a certificate from a fixed path under /etc, so it gets an /etc that only it sees.
    own_etc = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc && exec "$@"']
    manager = [install.kueue() / "kueue", f"--config={FOLDER / 'config.json'}"]
    daemons.start(
        NAME,
        [*network.inside(), *own_etc, FOLDER / "etc", *manager],
        KUBECONFIG=str(credentials.kubeconfig("admin")),
    )


def _webhooks():
    """Kueue's two configurations, cut down to the kinds in use and pointed at the hub."""
    authority = base64.b64encode(credentials.certificate("ca").read_bytes()).decode()

    def wanted(hook):
        rule = hook["rules"][0]
        return rule["apiGroups"] == [_GROUP] or rule["resources"] in (["jobs"], ["rayclusters"])

    def by_url(hook):
        path = hook["clientConfig"]["service"]["path"]
        url = f"https://{network.HUB_ADDRESS}:{WEBHOOK_PORT}{path}"
        return hook | {"clientConfig": {"url": url, "caBundle": authority}}

    for each in yaml.safe_load_all((install.kueue() / "webhooks.yaml").read_text()):
        hooks = [by_url(hook) for hook in each["webhooks"] if wanted(hook)]
        yield each | {"metadata": {"name": NAME}, "webhooks": hooks}


def _object(kind, spec):
    identity = {"apiVersion": f"{_GROUP}/v1beta2", "kind": kind, "metadata": {"name": QUEUE}}
    return identity | {"spec": spec}


def _crds():
    return f"--filename={install.kueue() / 'crds'}"
