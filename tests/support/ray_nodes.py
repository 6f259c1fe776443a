"""Runs a command beside a real Ray cluster. Use it inside `isolated()`.

Usage: ray_nodes.py "OPTIONS OF A NODE"... -- COMMAND. The head has no resources.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

# Not 127.0.0.1, which Ray would replace by looking for a route out.
HEAD = "127.0.0.2"
ADDRESS = f"{HEAD}:6379"


def kill(node):
    """Kills a node and all of its processes. One that is asked to stop takes many seconds."""
    if node.poll() is None:
        root = psutil.Process(node.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def start(stack, address, *options):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
    command += [f"--node-ip-address={address}", "--object-store-memory=80000000"]
    command += ["--dashboard-agent-listen-port=0"]
    env = os.environ | {"QUANTCAL_NODE_IP": address}
    node = stack.enter_context(
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)
    )
    stack.callback(kill, node)
    assert any("Ray runtime started" in line for line in node.stdout)
    return node


def join(stack, number, options):
    """Starts the node 127.0.0.`number`, from 3 to 8, and returns its process."""
    ports = (f"--min-worker-port=2{number}000", f"--max-worker-port=2{number}999")
    return start(stack, f"127.0.0.{number}", f"--address={ADDRESS}", *ports, *options.split())


@contextmanager
def cluster():
    """Yields the stack that stops the nodes."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            VLLM_CACHE_ROOT=str(Path.home() / ".cache" / "vllm"),
            PYTHONPATH=os.pathsep.join([str(Path(__file__).with_name("ray_site")), *sys.path[1:]]),
            PYTHONUNBUFFERED="1",
            QUANTCAL_NODE_IP="127.0.0.9",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
            RAY_USAGE_STATS_ENABLED="0",
        )
        options = ("--head", "--include-dashboard=false", "--num-cpus=0", "--num-gpus=0")
        start(stack, HEAD, *options)
        yield stack


if __name__ == "__main__":
    with cluster() as nodes:
        divider = sys.argv.index("--")
        for number, options in enumerate(sys.argv[1:divider], 3):
            join(nodes, number, options)
        sys.exit(subprocess.run(sys.argv[divider + 1 :], check=False).returncode)
