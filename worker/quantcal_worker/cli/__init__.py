"""The `quantcal` command: `commands` starts each, and `ending` ends it."""

import sys
from importlib.util import find_spec


def main() -> None:
    if not find_spec("typer"):
        sys.exit("error: this command needs quantcal's [worker] extra, which is not installed")
    from quantcal_worker.cli.commands import app

    app(prog_name="quantcal")
