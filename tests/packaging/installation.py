"""A clean virtual environment, and the commands in it."""

import os
import sys

from tests.support import commands
from tests.support.checkout import UV

_LEADS_TO_THE_CHECKOUT = ("PYTHONPATH", "VIRTUAL_ENV")


def run(*argv, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name not in _LEADS_TO_THE_CHECKOUT}
    return commands.run(argv, check=check, env=env, cwd=cwd, timeout=None)


class Installation:
    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "venv/bin"
        run(UV, "venv", f"--python={sys._base_executable}", "venv", cwd=folder)

    def install(self, requirement):
        self._pip("install", requirement)

    def packages(self):
        lines = self._pip("list", "--format=freeze").stdout.splitlines()
        return {line.partition("==")[0] for line in lines}

    def run(self, program, *args, check=True):
        return run(self.programs / program, *args, cwd=self.folder, check=check)

    def _pip(self, *args):
        return run(UV, "pip", *args, f"--python={self.programs / 'python'}", cwd=self.folder)
