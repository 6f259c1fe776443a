"""The cluster's private network. No namespace has a default route or a link to the host.

The control plane, DNS, MinIO and test commands share one namespace, the hub. Each node has
another, plugged into a bridge in the hub.
"""

import ipaddress
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.support.commands import run

from .paths import NAME

MACHINES = ipaddress.ip_network("10.77.0.0/24")
PODS = ipaddress.ip_network("10.78.0.0/16")
SERVICES = ipaddress.ip_network("10.79.0.0/16")

HUB = "hub"
HUB_ADDRESS = MACHINES[1]


@dataclass(frozen=True)
class Node:
    number: int

    @property
    def name(self):
        return f"node{self.number}"

    @property
    def address(self):
        return MACHINES[10 + self.number]

    @property
    def pods(self):
        return list(PODS.subnets(new_prefix=24))[self.number]


NODES = (Node(1), Node(2))
PLACES = (HUB, *(node.name for node in NODES))


def inside(place=HUB):
    """The words that make the command after them run in the hub's or a node's network."""
    return ["nsenter", f"--net={_handle(place)}"]


def create():
    if not Path("/proc/sys/net/bridge").exists() and shutil.which("modprobe"):
        run(["modprobe", "br_netfilter"])
    for place in PLACES:
        run(["ip", "netns", "add", _handle(place).name])
        _ip(place, "link set lo up")
    # Left to itself, a bridge changes its MAC address as ports are added.
    _ip(HUB, "link add switch address 02:77:00:00:00:01 type bridge")
    _bring_up(HUB, "switch", HUB_ADDRESS)
    for node in NODES:
        _plug_in(node)
    _ip(HUB, f"route add {SERVICES} via {NODES[0].address}")


def remove():
    for handle in map(_handle, PLACES):
        if handle.exists():
            run(["ip", "netns", "delete", handle.name])


def _plug_in(node):
    _ip(HUB, f"link add {node.name} type veth peer name eth0 netns {_handle(node.name).name}")
    _ip(HUB, f"link set {node.name} master switch up")
    _bring_up(node.name, "eth0", node.address)
    # kube-proxy rewrites a Service's address only after the kernel has found a route to it.
    _ip(node.name, f"route add {SERVICES} dev eth0")
    _ip(HUB, f"route add {node.pods} via {node.address}")
    for other in NODES:
        if other != node:
            _ip(node.name, f"route add {other.pods} via {other.address}")


def _bring_up(place, device, address):
    _ip(place, f"address add {address}/{MACHINES.prefixlen} dev {device}")
    _ip(place, f"link set {device} up")


def _ip(place, command):
    run([*inside(place), "ip", *command.split()])


def _handle(place):
    return Path(f"/run/netns/{NAME}-{place}")
