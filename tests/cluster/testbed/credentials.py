"""A throwaway certificate authority, and the kubeconfigs that it signs."""

import json

from tests.support.commands import run

from .network import HUB_ADDRESS, SERVICES
from .paths import STATE

FOLDER = STATE / "credentials"
API_PORT = 6443


def certificate(name):
    return FOLDER / f"{name}.crt"


def key(name):
    return FOLDER / f"{name}.key"


def kubeconfig(name):
    return FOLDER / f"{name}.kubeconfig"


def create():
    """Make the authority, the API server's certificate and the administrator's kubeconfig."""
    FOLDER.mkdir(mode=0o700)
    _issue("ca", "/CN=quantcal-testbed", "-addext", "keyUsage=critical,keyCertSign")
    names = ["DNS:kubernetes.default.svc", f"IP:{HUB_ADDRESS}", f"IP:{SERVICES[1]}"]
    _sign("apiserver", "/CN=kube-apiserver", f"subjectAltName={','.join(names)}")
    add_user("admin", "/O=system:masters/CN=admin")


def add_user(name, subject):
    """Write a kubeconfig for `subject`, and return its path."""
    _sign(name, subject, "extendedKeyUsage=clientAuth")
    server = {
        "server": f"https://{HUB_ADDRESS}:{API_PORT}",
        "certificate-authority": certificate("ca"),
    }
    user = {"client-certificate": certificate(name), "client-key": key(name)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "testbed", "cluster": server}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": name}}],
        "current-context": "testbed",
    }
    kubeconfig(name).write_text(json.dumps(config, default=str))
    return kubeconfig(name)


def _sign(name, subject, extension):
    authority = ["-CA", certificate("ca"), "-CAkey", key("ca")]
    _issue(name, subject, *authority, "-addext", "basicConstraints=CA:FALSE", "-addext", extension)


def _issue(name, subject, *options):
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    files = ["-keyout", key(name), "-out", certificate(name)]
    run(["openssl", "req", "-x509", "-days", "365", "-subj", subject, *new_key, *files, *options])
