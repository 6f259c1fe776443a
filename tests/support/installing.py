"""Installs programs that tests need, outside the checkout. Repeating it costs nothing."""

import asyncio
import hashlib
import logging
import os
import shutil
from pathlib import Path

import rattler

from tests.support.commands import run

log = logging.getLogger(__name__)

CACHE = Path(os.environ.get("QUANTCAL_TESTBED_CACHE", "~/.cache/quantcal/testbed"))
CACHE = CACHE.expanduser().resolve()


def once(name, pins, install):
    """The folder that `install(pins, folder)` filled. A new pin or a broken install starts anew."""
    folder = CACHE / "tools" / f"{name}-{hashlib.sha256(repr(pins).encode()).hexdigest()[:8]}"
    finished = folder / ".finished"
    if not finished.exists():
        log.info("Installing %s into %s", pins, folder)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        install(pins, folder)
        finished.touch()
    return folder


def apt_install(packages):
    log.info("Installing %s with apt-get", packages)
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    run(["apt-get", "update"], env=env)
    run(["apt-get", "install", "-y", "--no-install-recommends", "--no-remove", *packages], env=env)


def conda_install(specs, folder):
    async def solve_and_install():
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=CACHE / "downloads/index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, folder, cache_dir=CACHE / "downloads/packages", show_progress=False
        )

    asyncio.run(solve_and_install())
