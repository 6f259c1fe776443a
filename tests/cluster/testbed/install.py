"""The cluster's programs, their pins, and how those that no registry has are built."""

import json
import os
import re
import shutil
from pathlib import Path

from tests.support.commands import run
from tests.support.installing import apt_install, conda_install, once

from .paths import BIN

CNI_PLUGINS = Path("/usr/lib/cni")

# Found by program, not by package, so that a containerd that came with Docker is left in place.
DEBIAN_PACKAGES = {
    "conntrack": "conntrack",
    "containerd": "containerd",
    "containernetworking-plugins": CNI_PLUGINS / "bridge",
    "iproute2": "ip",
    "iptables": "iptables",
    "jq": "jq",
    "openssl": "openssl",
    "runc": "runc",
}
CONDA_PACKAGES = [
    "coredns==1.8.4",
    "etcd==3.4.16",
    "kubernetes-client==1.34.3",
    "kubernetes-helm==4.2.0",
    "kubernetes-node==1.34.3",
    "kubernetes-server==1.34.3",
    "minio-server==2025.01.20.14.49.07",
    "rclone==1.73.3",
]
KUBERAY_MODULE = "github.com/ray-project/kuberay/ray-operator@v1.8.0"
KUEUE_MODULE = "sigs.k8s.io/kueue@v0.17.0"
NEEDED_GO = (1, 26)
GO_PACKAGE = "go-nocgo==1.26.3"


def everything():
    if missing := missing_debian_packages():
        apt_install(missing)
    programs = once("conda", CONDA_PACKAGES, conda_install) / "bin"
    BIN.unlink(missing_ok=True)
    BIN.symlink_to(programs)
    kuberay()


def missing_debian_packages():
    return [name for name, program in DEBIAN_PACKAGES.items() if not shutil.which(program)]


def kuberay():
    """The folder that holds KubeRay's `ray-operator` and its `crds`."""
    return once("kuberay", KUBERAY_MODULE, _build_kuberay)


def kueue():
    """The folder that holds `kueue`, its `crds` and `webhooks.yaml`. Built on first use only."""
    return once("kueue", KUEUE_MODULE, _build_kueue)


def _build_kuberay(module, folder):
    source = _go_install(module, module, folder)
    _copy_crds(source / "config/crd/bases", folder)


def _build_kueue(module, folder):
    source = _go_install(module, module.replace("@", "/cmd/kueue@"), folder)
    _copy_crds(source / "config/components/crd/bases", folder)
    shutil.copyfile(source / "config/components/webhook/manifests.yaml", folder / "webhooks.yaml")


def _go_install(module, program, folder):
    """Build one of a module's programs into `folder`, and return where the module's source is."""
    go = _go_on_path() or once("go", [GO_PACKAGE], conda_install) / "bin/go"
    # A GOROOT meant for the machine's own Go would mislead the one installed here.
    env = os.environ | {"GOBIN": str(folder), "GOROOT": "", "GOTOOLCHAIN": "local"}
    run([go, "install", program], env=env | {"CGO_ENABLED": "0"}, timeout=1800)
    return Path(json.loads(run([go, "mod", "download", "-json", module], env=env).stdout)["Dir"])


def _copy_crds(source, folder):
    (folder / "crds").mkdir()
    for crd in source.glob("*.yaml"):
        shutil.copyfile(crd, folder / "crds" / crd.name)


def _go_on_path():
    """The machine's own Go, if it is new enough."""
    go = shutil.which("go")
    version = go and re.search(r"go(\d+)\.(\d+)", run([go, "version"]).stdout)
    return go if version and tuple(map(int, version.groups())) >= NEEDED_GO else None
