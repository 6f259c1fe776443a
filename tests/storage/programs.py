"""Installs the servers beside the test cluster's programs, and runs them on loopback."""

import os
import subprocess
from contextlib import contextmanager

from tests.cluster.testbed import install
from tests.support.commands import run, wait_until
from tests.support.installing import conda_install, once
from tests.support.skipping import skip_unless_ci

MINIO = next(pin for pin in install.CONDA_PACKAGES if pin.startswith("minio-server"))
CONDA_PACKAGES = [MINIO, "nodejs==22.22.3", "openssl"]
AZURITE = "azurite@3.35.0"


def program(name):
    return _installed("storage", CONDA_PACKAGES, conda_install) / "bin" / name


def azurite():
    script = _installed("azurite", AZURITE, _npm_install) / "node_modules/.bin/azurite-blob"
    return [program("node"), script]


@contextmanager
def running(command, folder, is_ready, **variables):
    log = folder / "server.log"
    with log.open("w") as output:
        env = {"HOME": str(folder), "PATH": os.environ["PATH"], **variables}
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)

    def answers():
        assert process.poll() is None, log.read_text()
        try:
            return is_ready()
        except OSError:
            return False

    try:
        wait_until(answers, command[0], interval=0.1)
        yield
    finally:
        process.kill()
        process.wait()


def _installed(name, pins, installer):
    try:
        return once(name, pins, installer)
    except Exception as error:
        skip_unless_ci(f"cannot install {pins}: {error}")


def _npm_install(package, folder):
    env = os.environ | {"PATH": f"{program('npm').parent}:{os.environ['PATH']}"}
    quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    run([program("npm"), "install", "--prefix", folder, *quiet, package], env=env)
