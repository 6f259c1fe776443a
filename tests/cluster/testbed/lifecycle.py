"""Bringing the whole cluster up and down, in order."""

import contextlib
import fcntl
import json
import logging
import os
import shutil

from tests.support.installing import CACHE

from . import (
    admission,
    cgroups,
    control_plane,
    credentials,
    daemons,
    images,
    install,
    kuberay,
    network,
    nodes,
)
from .cluster import Cluster
from .paths import LOGS, STATE

log = logging.getLogger(__name__)

STARTED = STATE / "started"


class ClusterBusyError(RuntimeError):
    """Another process is using the cluster."""


@contextlib.contextmanager
def running():
    """A cluster for the length of the block.

    With QUANTCAL_TESTBED_KEEP=1, reuse one that is up, and leave it up.
    """
    if os.environ.get("QUANTCAL_TESTBED_KEEP") == "1":
        if not is_up():
            up()
        with _lock(fcntl.LOCK_SH):
            yield Cluster()
    else:
        with _lock(fcntl.LOCK_EX):
            _start()
            try:
                yield Cluster()
            finally:
                _stop()


def up():
    """Start a fresh cluster, in place of whatever an earlier run left."""
    with _lock(fcntl.LOCK_EX):
        _start()


def down():
    with _lock(fcntl.LOCK_EX):
        _stop()


def is_up():
    """Whether a whole cluster is running, with this environment in its containers."""
    return (
        STARTED.exists()
        and all(map(daemons.pid_of, STARTED.read_text().split()))
        and json.loads(images.MOUNTS.read_text()) == images.mounts()
    )


def _start():
    _stop()
    install.everything()
    if STATE.exists():
        shutil.rmtree(STATE)
    LOGS.mkdir(parents=True)
    log.info("Starting the cluster, with logs in %s", LOGS)
    try:
        network.create()
        credentials.create()
        images.MOUNTS.write_text(json.dumps(images.mounts()))
        control_plane.start()
        admission.add()
        nodes.start()
        Cluster.s3.start()
        kuberay.add()
        nodes.wait_until_ready()
        nodes.set_gpus(nodes.GPUS)
    except BaseException:
        _stop()
        raise
    STARTED.write_text("\n".join(daemons.recorded()))


def _stop():
    STARTED.unlink(missing_ok=True)
    for name in daemons.recorded():
        daemons.stop(name)
    cgroups.remove()
    network.remove()


@contextlib.contextmanager
def _lock(mode):
    """Tells a live run from a crashed one, whose lock the kernel has released."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClusterBusyError(
                f"another process is using the test cluster in {CACHE}: wait for it, "
                "or set QUANTCAL_TESTBED_CACHE to another folder"
            ) from None
        yield
