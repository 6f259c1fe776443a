"""Runs a command in a network namespace with no route out, where Ray can call nobody."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.skipping import skip_unless_ci

_UNSHARE = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])


def isolated():
    """The words to put before a command."""
    if subprocess.run([*_UNSHARE, "true"], capture_output=True, check=False).returncode:
        skip_unless_ci("tests that start Ray need a network namespace: run them as root")
    return [*_UNSHARE, sys.executable, str(Path(__file__).with_name("with_loopback.py"))]
