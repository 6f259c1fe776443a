"""Runs a command in a network namespace with no route out, where Ray can call nobody."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

import pytest

_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
_UNSHARE = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])


def skip_unless_ci(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def isolated():
    """The words to put before a command."""
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode:
        skip_unless_ci("tests that start Ray need a network namespace: run them as root")
    return [*_UNSHARE, sys.executable, __file__]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
