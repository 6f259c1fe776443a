"""Start the test cluster, run commands against it, and stop it."""

import argparse
import logging
import os
import sys

from . import client, host, lifecycle, network


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("up", help="install what is missing and start a fresh cluster")
    actions.add_parser("down", help="stop the cluster, or what a crashed run left of it")
    execute = actions.add_parser("exec", help="run a command with kubectl and helm set up")
    execute.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    logging.basicConfig(format="%(message)s")
    logging.getLogger("tests").setLevel(logging.INFO)
    if reason := host.why_unsupported():
        sys.exit(reason)
    match arguments.action:
        case "up":
            lifecycle.up()
        case "down":
            lifecycle.down()
        case "exec" if lifecycle.is_up():
            argv = [*network.inside(), *arguments.command]
            os.execvpe(argv[0], argv, client.environment())
        case "exec":
            sys.exit(f"the test cluster is not up: run `{parser.prog} up`")


if __name__ == "__main__":
    try:
        main()
    except lifecycle.ClusterBusyError as error:
        sys.exit(str(error))
