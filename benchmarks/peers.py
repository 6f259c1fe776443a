"""Runs llm-compressor and auto-round, which need an older transformers than ours, apart."""

import os
import sys

from tests.support.checkout import UV
from tests.support.commands import run

PEERS = "llmcompressor==0.15.0,auto-round==0.16.1"


def add_arguments(parser):
    parser.add_argument("--no-peer", action="store_true", help="leave out the peers")
    parser.add_argument(
        "--peer-site",
        help="a folder with the peers installed. By default uv installs them",
    )


def python(options):
    """Returns the command that starts Python with the peer, having installed that if it must."""
    if options.peer_site:
        path = filter(None, [options.peer_site, os.environ.get("PYTHONPATH")])
        return ["env", f"PYTHONPATH={os.pathsep.join(path)}", sys.executable]
    overlay = [UV, "run", "--no-project", f"--python={sys.executable}", f"--with={PEERS}"]
    # An import compiles the peer's modules, which no timed run should have to.
    run([*overlay, "python", "-c", "import llmcompressor"], timeout=None)
    return [*overlay, "python"]
