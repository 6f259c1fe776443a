"""Connects to Ray: a private cluster on this machine, or one that already runs.

Ray reads its settings when it is imported, so it is imported late. Disconnecting frees the
actors and their placement groups.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from quantcal_api.locations import NO_TELEMETRY, NODE_IP_VARIABLE
from quantcal_api.outcome import Cause
from quantcal_worker.common.errors import StageError

_OBJECT_STORE_BYTES = 80 * 2**20
"""The object store is near Ray's minimum, because results go to storage and not through Ray."""

_CONNECT_SECONDS = 30


@contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    # With clustering off Ray stays on the loopback address, and does not look for another.
    os.environ.update(NO_TELEMETRY, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Other users of this machine can reach Ray's ports, so Ray requires a token.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="quantcal-") as private_home:
        # Without this file the head queries cloud metadata addresses, even with usage stats off.
        Path(private_home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = private_home
        try:
            with _connected(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}},
            ):
                os.environ["HOME"] = home
                yield
        finally:
            os.environ["HOME"] = home


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Joins a running cluster. A Ray driver needs a local node, so this starts an empty one."""
    os.environ.update(NO_TELEMETRY)
    _check_reachable(address)
    own_ip = os.environ.get(NODE_IP_VARIABLE)
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--address={address}"),
        *("--num-cpus=0", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"),
        # The agent takes a free port, in case this machine runs a node already.
        "--dashboard-agent-listen-port=0",
        *([f"--node-ip-address={own_ip}"] if own_ip else []),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            _await_start(node, address)
            with _connected(address=address, _node_ip_address=own_ip):
                yield
        finally:
            node.terminate()


@contextmanager
def _connected(**settings: Any) -> Iterator[None]:
    import ray

    ray.init(logging_level="ERROR", **settings)
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    try:
        socket.create_connection(host_and_port(address), _CONNECT_SECONDS).close()
    except OSError as error:
        raise StageError(Cause.WORKER_FAULT, f"cannot reach Ray at {address}: {error}") from error


def _await_start(node: subprocess.Popen[str], address: str) -> None:
    """Waits with no timeout, because `ray start` gives up by itself if the head is silent."""
    assert node.stdout is not None
    if not any("Ray runtime started" in line for line in node.stdout):
        raise StageError(Cause.WORKER_FAULT, f"cannot join the Ray cluster at {address}")


def host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise StageError(
        Cause.INVALID_SPEC, f"Ray's address must be HOST:PORT, such as head:6379, not {address}"
    )
