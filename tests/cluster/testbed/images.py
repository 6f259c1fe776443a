"""Thin images: a config and a few links, over the host's own Python environment and /usr.

runc.sh mounts those into their containers, read-only and at their paths on the host. Only the
folders themselves are mounted, so a parent that is closed to other users does not matter.
"""

import hashlib
import io
import json
import sys
import sysconfig
import tarfile
from dataclasses import dataclass
from pathlib import Path

from . import dockerfile
from .paths import STATE

SANDBOX = "localhost/sandbox:testbed"
MOUNTS = STATE / "container-mounts.json"

SYSTEM = ["/usr", "/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/ssl/certs"]
FILES = {
    "etc/passwd": b"root:x:0:0::/root:/bin/sh\nquantcal:x:1000:1000::/home/quantcal:/bin/sh\n",
    "etc/group": b"root:x:0:\nquantcal:x:1000:\n",
    "etc/nsswitch.conf": b"hosts: files dns\n",
}


@dataclass(frozen=True)
class Image:
    name: str
    archive: Path


def sandbox():
    """The image whose one process holds a pod's namespaces open."""
    return _pack(SANDBOX, {"Entrypoint": ["/usr/bin/sleep", "infinity"]})


def from_dockerfile(path):
    config = dockerfile.runtime_config(path.read_text())
    config["Env"] = [
        setting.replace("=", f"={sysconfig.get_path('scripts')}:", 1)
        if setting.startswith("PATH=")
        else setting
        for setting in config["Env"]
    ]
    # A new config gets a new tag, which a cluster that was left up cannot mistake for the old.
    return _pack(f"localhost/quantcal:t{_sha256(json.dumps(config).encode())[:12]}", config)


def mounts():
    """The environment that is running the tests, as OCI mounts."""
    # The interpreter's link may lead through an alias of its real folder.
    interpreter = Path(sys._base_executable).parent.parent
    wanted = {*map(Path, [*SYSTEM, sys.prefix, sys.base_prefix]), interpreter, *_editable_sources()}
    return [
        {"type": "bind", "source": str(path), "destination": str(path), "options": ["rbind", "ro"]}
        for path in sorted(wanted)
        if path.exists() and wanted.isdisjoint(path.parents)
    ]


def _editable_sources():
    links = Path(sysconfig.get_path("purelib")).glob("*.pth")
    lines = (line for link in links for line in link.read_text().splitlines())
    return [Path(line) for line in lines if line.startswith("/")]


def _pack(name, config):
    """Write an archive in the format of `docker save`."""
    layer = _root_layer()
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{_sha256(layer)}"]}
    description = {"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs}
    manifest = [{"RepoTags": [name], "Config": "config.json", "Layers": ["layer.tar"]}]
    path = STATE / f"image-{name.rpartition(':')[2]}.tar"
    with tarfile.open(path, "w") as archive:
        _add(archive, "manifest.json", json.dumps(manifest).encode())
        _add(archive, "config.json", json.dumps(description).encode())
        _add(archive, "layer.tar", layer)
    return Image(name, path)


def _root_layer():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as layer:
        _add(layer, "tmp", type=tarfile.DIRTYPE, mode=0o1777)
        for folder in ("etc", "home"):
            _add(layer, folder, type=tarfile.DIRTYPE, mode=0o755)
        _add(layer, "home/quantcal", type=tarfile.DIRTYPE, mode=0o755, uid=1000, gid=1000)
        for link in ("bin", "lib", "lib64", "sbin"):
            _add(layer, link, type=tarfile.SYMTYPE, linkname=f"usr/{link}")
        for name, content in FILES.items():
            _add(layer, name, content)
    return buffer.getvalue()


def _add(archive, name, content=b"", **attributes):
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for attribute, value in attributes.items():
        setattr(entry, attribute, value)
    archive.addfile(entry, io.BytesIO(content))


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
