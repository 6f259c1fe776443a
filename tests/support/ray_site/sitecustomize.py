"""Loaded by Python in the tests' Ray nodes, so that Ray never aims a socket outside them.

Even with --node-ip-address, Ray connects a UDP socket toward a public DNS server to see which
address the kernel would pick. Here the answer is always loopback, so a node works only if
quantcal has told it its address.
"""

import os
import sys

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

# With that setting `ray start` would refuse to join a cluster.
if "start" in sys.orig_argv:
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda address=None: "127.0.0.1"
