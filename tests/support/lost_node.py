"""Loses a node under a real actor pool, and then replaces it. Use it inside `isolated()`.

Usage: python -m tests.support.lost_node FOLDER. Two ranks of two bundles each run on three
nodes. A stand-in takes vLLM's place, and writes each unit's labels and nodes to FOLDER.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from quantcal_api.locations import REPLICA_LABEL
from quantcal_api.spec import Parallelism
from tests.support import ray_nodes

UNITS = 6


class StandIn:
    """Each rank holds its first unit until the test has lost a node, or replaced it."""

    def __init__(self, folder):
        self.folder = folder

    def start_in(self, group):
        import ray

        ids = ray.util.placement_group_table(group)["bundles_to_node_id"].values()
        nodes = [node for node in ray.nodes() if node["NodeID"] in ids]
        self.place = {node["NodeManagerAddress"]: node["Labels"][REPLICA_LABEL] for node in nodes}
        self.label = min(self.place.values())

    def run_in_steps(self, unit):
        yield 3
        (self.folder / f"busy-{self.label}").write_text(os.environ["QUANTCAL_NODE_IP"])
        if self.label == "0":
            wait_for(self.folder / "lost")
            if len(list(self.folder.glob("unit-*"))) >= 2:
                wait_for(self.folder / "back")
        elif "127.0.0.6" in self.place:
            (self.folder / "back").touch()
        else:
            time.sleep(600)  # As a collective does when its peer has died.
        (self.folder / f"unit-{unit.index}").write_text(json.dumps(self.place))

    def flush(self):
        pass


def wait_for(path):
    deadline = time.monotonic() + 120
    while not (path.exists() and (path.stat().st_size or not path.name.startswith("busy"))):
        assert time.monotonic() < deadline, f"no {path.name}"
        time.sleep(0.05)


def drive(folder):
    from quantcal_worker.calibration.dispatch import dispatch
    from quantcal_worker.calibration.throughput import ThroughputMeter
    from quantcal_worker.distributed.actor_pool import RayActorPool
    from quantcal_worker.distributed.cluster import joined_cluster
    from quantcal_worker.plan.types import Unit

    def unfinished(units):
        return [unit for unit in units if not (folder / f"unit-{unit.index}").exists()]

    units = [Unit(index=index, batches=[[8]], histograms=False) for index in range(UNITS)]
    parallelism = Parallelism(data_parallel=2, tensor_parallel=2)
    with joined_cluster(ray_nodes.ADDRESS):
        moves = []
        meter = ThroughputMeter(UNITS, units, time.monotonic, moves.append)
        pool = RayActorPool(StandIn, (folder,), parallelism, "cuda", 60)
        dispatch(units, pool, unfinished, meter)
    assert sorted(moves) == [3] * UNITS + [5] * UNITS, moves


def node(label, gpus):
    return f"--num-cpus=0 --num-gpus={gpus} --labels={REPLICA_LABEL}={label}"


def disturb(folder):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would check the nodes' GPUs against it.
    os.environ.update(RAY_health_check_period_ms="300")
    with ray_nodes.cluster() as stack:
        ray_nodes.join(stack, 3, node(0, 2))
        pair = [ray_nodes.join(stack, number, node(1, 1)) for number in (4, 5)]
        command = [sys.executable, "-m", __spec__.name, folder, "drive"]
        driver = stack.enter_context(subprocess.Popen(command))
        stack.callback(driver.terminate)
        for label in "01":
            wait_for(folder / f"busy-{label}")
        # Not the actor's own node, so that no call fails.
        ray_nodes.kill(pair[(folder / "busy-1").read_text() == "127.0.0.4"])
        (folder / "lost").touch()
        ray_nodes.join(stack, 6, node(1, 1))
        return driver.wait(120)


if __name__ == "__main__":
    sys.exit((drive if "drive" in sys.argv[2:] else disturb)(Path(sys.argv[1])))
