"""KubeRay's own CRDs and operator. The operator runs beside the control plane, not in a pod."""

from . import client, credentials, daemons, install, network

NAME = "kuberay"


def add():
    # Client-side apply would keep a copy of each CRD in an annotation, and they are too large.
    client.kubectl("apply", "--server-side", _crds())
    client.kubectl("wait", "--for=condition=Established", "--timeout=120s", _crds())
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
    return f"--filename={install.kuberay() / 'crds'}"
