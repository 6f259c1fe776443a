"""A replica that runs no model, for the tests that are about the operator and Ray.

Its statistics are a function of each unit's tokens, so a unit that is lost, repeated or given the
wrong samples changes the artifacts. With TEST_GATE it runs only the units that `Gate` allows.
"""

import json
import os
import time
from pathlib import Path

MODULES = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")


def compute_capability():
    return None


class Replica:
    def __init__(self, arguments, settings):
        folder = Path(arguments["model"])
        assert (folder / "model.safetensors").exists()
        layers = range(json.loads((folder / "config.json").read_text())["num_hidden_layers"])
        self.sites = [f"model.layers.{layer}.{module}" for layer in layers for module in MODULES]

    def run(self, unit, samples):
        _wait_at_gate(unit)
        ids = [int(token) for sample in samples for token in sample.ids]
        yield len(ids)
        return [lambda: {name: _observe(name, ids, n) for n, name in enumerate(self.sites)}]

    def finish(self):
        pass

    def close(self):
        pass


def _wait_at_gate(unit):
    if gate := os.environ.get("TEST_GATE"):
        while not Path(gate, f"allow-{unit.index}").exists():
            time.sleep(0.1)


def _observe(name, ids, number):
    # Every Python process in a pod loads this module, and most of them need neither of these.
    import numpy as np

    from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site

    low, high = (np.float32([(1 + sum(ids[number::step]) % 997) / 256]) for step in (2, 3))
    return Observation(Site(name, Kind.LINEAR), -low, high, np.int64([len(ids)]), Histogram.empty())
