"""The nodes: containerd, a kubelet and kube-proxy, in namespaces set up by node.sh."""

import json
import os
import shlex
from pathlib import Path

from tests.support.commands import run, wait_until

from . import cgroups, client, credentials, daemons, images, network
from .install import CNI_PLUGINS
from .network import NODES
from .paths import LOGS, STATE

HERE = Path(__file__).parent

# What each node tells the scheduler. Pods share the machine's real CPUs, and no GPU is behind it.
CPUS = 16
GPUS = 4
GPU_RESOURCE = "nvidia.com/gpu"


def start():
    for node in NODES:
        _start(node)
    for node in NODES:
        daemons.wait_for(node.name, lambda node=node: _ctr(node, "version"))
    load_image(images.sandbox())


def wait_until_ready():
    for node in NODES:
        daemons.wait_for(node.name, lambda node=node: _takes_pods(node))


def load_image(image):
    for node in NODES:
        _ctr(node, "images", "import", f"--snapshotter={_snapshotter()}", image.archive)


def load_built_image(builder, name, node):
    """Through a pipe, since an archive would be one more copy of 10 GB."""
    save = {
        "buildah": ["buildah", "push", "--quiet", name, f"docker-archive:/dev/stdout:{name}"],
        "docker": ["docker", "save", name],
    }[builder]
    load = [*_ctr_of(node), "images", "import", f"--snapshotter={_snapshotter()}", "-"]
    pipeline = f"{shlex.join(save)} | {shlex.join(load)}"
    run(["bash", "-o", "pipefail", "-c", pipeline], timeout=1800)


def remove_image(name, node):
    """Under all of its names: the runtime adds one, and keeps the layers while any is left."""
    listing = [line.split() for line in _ctr(node, "images", "list").stdout.splitlines()]
    digests = {digest for reference, _, digest, *_ in listing if reference == name}
    if names := [reference for reference, _, digest, *_ in listing if digest in digests]:
        _ctr(node, "images", "remove", "--sync", *names)


def set_gpus(count):
    """Make each node offer `count` GPUs, and wait until the scheduler can see them."""
    patch = json.dumps({"status": {"capacity": {GPU_RESOURCE: str(count)}}})

    def offered_by(node):
        status = client.get("node", node.name)["status"]
        if status["capacity"].get(GPU_RESOURCE) != str(count):
            client.kubectl("patch", "node", node.name, "--subresource=status", "--patch", patch)
        return status["allocatable"].get(GPU_RESOURCE) == str(count)

    def offered_by_all():
        # Every node is patched on the first round, so that their kubelets catch up together.
        offers = [offered_by(node) for node in NODES]
        return all(offers)

    wait_until(offered_by_all, f"{count} GPUs on each node")


def _start(node):
    folder = STATE / node.name
    (folder / "cni").mkdir(parents=True)
    (folder / "cni/pods.conflist").write_text(json.dumps(_pod_network(node)))
    (folder / "containerd.toml").write_text(_containerd_config(folder))
    (folder / "kubelet.json").write_text(json.dumps(_kubelet_config()))
    namespaces = ["--mount", "--uts", "--ipc", "--cgroup", "--pid", "--mount-proc"]
    # Killing unshare kills the node's PID 1, and with it every pod and every mount.
    isolate = ["unshare", *namespaces, "--kill-child"]
    subject = f"/O=system:nodes/CN=system:node:{node.name}"
    daemons.start(
        node.name,
        [*cgroups.create(node.name), *network.inside(node.name), *isolate, HERE / "node.sh"],
        NODE_NAME=node.name,
        NODE_FOLDER=str(folder),
        NODE_ADDRESS=str(node.address),
        OFFERED_CPUS=str(CPUS),
        REAL_CPUS=" ".join(map(str, os.sched_getaffinity(0))),
        LOGS=str(LOGS),
        POD_NETWORK=str(network.PODS),
        KUBELET_KUBECONFIG=str(credentials.add_user(node.name, subject)),
        PROXY_KUBECONFIG=str(credentials.add_user(f"{node.name}-proxy", "/CN=system:kube-proxy")),
        CONTAINER_MOUNTS=str(images.MOUNTS),
    )


def _takes_pods(node):
    found = client.get("node", node.name)
    # The not-ready taint is lifted by the controller manager, so this shows that it works too.
    return found and not found["spec"].get("taints")


def _ctr(node, *args):
    return run([*_ctr_of(node), *args])


def _ctr_of(node):
    socket = f"/proc/{daemons.pid_of(node.name)}/root/run/containerd/containerd.sock"
    return ["ctr", f"--address={socket}", "--namespace=k8s.io", "--connect-timeout=1s"]


def _snapshotter():
    """`native` works anywhere, but copies the image for each container: only thin ones bear it."""
    file_system = run(["stat", "--file-system", "--format=%T", STATE]).stdout.strip()
    has_overlay = "overlay" in Path("/proc/filesystems").read_text().split()
    return "overlayfs" if has_overlay and file_system in ("btrfs", "ext2/ext3", "xfs") else "native"


def _pod_network(node):
    routes = [{"dst": str(net)} for net in (network.MACHINES, network.PODS, network.SERVICES)]
    bridge = {
        "type": "bridge",
        "isGateway": True,
        "hairpinMode": True,
        "ipam": {"type": "host-local", "subnet": str(node.pods), "routes": routes},
    }
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}


def _containerd_config(folder):
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    return f"""\
version = 2
# This plugin would write to the host's /opt.
disabled_plugins = ["io.containerd.internal.v1.opt"]

[{cri}]
sandbox_image = "{images.SANDBOX}"
disable_apparmor = true
disable_hugetlb_controller = true
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root may lack.
restrict_oom_score_adj = true
cni.bin_dir = "{CNI_PLUGINS}"
cni.conf_dir = "{folder / "cni"}"
containerd.snapshotter = "{_snapshotter()}"

[{cri}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "{HERE / "runc.sh"}"
"""


def _kubelet_config():
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(credentials.certificate("ca"))}},
        "clusterDNS": [str(network.HUB_ADDRESS)],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # Held to its limit of 200m, KubeRay's init container adds 20 s to each start of Ray.
        "cpuCFSQuota": False,
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # A change to the node's GPUs shows at once, and an unchanged status is not sent again.
        "nodeStatusUpdateFrequency": "2s",
        "nodeStatusReportFrequency": "5m",
        # There is no registry to pull an image back from, and a developer's disk is often full.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
