"""Implements the `quantcal` command. Start reading at `commands`.

`options` and `jobfile` turn the arguments into a spec, and `exit` ends each command.
"""

import sys
from importlib.util import find_spec


def main() -> None:
    if not find_spec("typer"):
        sys.exit("error: this command needs quantcal's [worker] extra, which is not installed")
    from quantcal_worker.cli.commands import app

    app(prog_name="quantcal")
