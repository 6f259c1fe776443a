"""Stands in for the calibrate stage alone, so that the stages around it are tested quickly."""

import numpy as np

from quantcal_worker.jobfile import load_spec
from quantcal_worker.output.workspace import Workspace
from quantcal_worker.stages.merge import merge
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site

LOW, HIGH = -4.48, 2.0


def prepare_and_merge(job):
    """As if every site had seen values from LOW to HIGH."""
    spec = load_spec(job)
    plan = prepare(spec)
    for unit in plan.units:
        statistics = {
            name: Observation(
                Site(name, Kind.KV if name.endswith("_cache") else Kind.LINEAR),
                np.float32([LOW]),
                np.float32([HIGH]),
                np.int64([unit.tokens]),
                Histogram.empty(),
            )
            for name in plan.needed_sites
        }
        Workspace(spec).work(plan.fingerprint).write_partial(unit, statistics)
    merge(spec)
    return spec
