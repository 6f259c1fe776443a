import json
from contextlib import contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import pytest

from quantcal_api.outcome import Cause
from quantcal_api.progress import PROGRESS_PATH
from quantcal_worker.calibration import runner
from quantcal_worker.common.errors import StageError
from quantcal_worker.stages import calibrate
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.statistics.observation import Histogram, Kind, Observation, Site
from quantcal_worker.workspace.workspace import Workspace
from tests.support.jobs import LENGTHS, load_spec
from tests.support.loopback import free_port


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return json.load(response) if response.status == 200 else response.status


def store_unit(spec, plan, unit):
    site, one = Site("model.layers.0.mlp.down_proj", Kind.LINEAR), np.float32([1])
    seen = Observation(site, -one, one, np.int64([unit.tokens]), Histogram.empty())
    Workspace(spec).work(plan.fingerprint).write_partial(unit, {site.name: seen})


def test_progress_is_served_before_the_engine_starts(quantcal, job, monkeypatch):
    port, seen = free_port(), []

    class Watcher:
        replica = SimpleNamespace(close=lambda: None)

        def __init__(self, *_):
            assert get(port, "/") == 404

        def start(self, *_):
            seen.append(get(port, PROGRESS_PATH))

        run = flush = start

    monkeypatch.setattr(calibrate, "Rank", Watcher)
    spec = load_spec(job())
    plan = prepare(spec).plan
    store_unit(spec, plan, plan.units[0])

    result = quantcal("calibrate", job(), "--progress-port", port)
    assert result.exit_code == 0, result.output
    assert seen[0] == seen[1] == {"samplesDone": len(plan.units[0].lengths)}
    assert seen[-1].pop("tokensPerSecond") > 0
    assert seen[-1] == {"samplesDone": len(LENGTHS), "secondsLeft": 0}
    assert "GET" not in result.output


@pytest.mark.parametrize("stores", [False, True])
def test_a_failure_on_ray_says_whether_this_attempt_stored_a_unit(job, monkeypatch, stores):
    @contextmanager
    def lose_every_rank(cpus):
        if stores:
            store_unit(spec, plan, plan.units[1])
        raise StageError(Cause.WORKER_FAULT, "every rank is lost")
        yield

    monkeypatch.setattr(runner, "private_cluster", lose_every_rank)
    spec = load_spec(job(parallelism={"dataParallel": 2}))
    plan = prepare(spec).plan
    store_unit(spec, plan, plan.units[0])
    with pytest.raises(StageError) as caught:
        calibrate.calibrate(spec)
    assert caught.value.progressed is stores
