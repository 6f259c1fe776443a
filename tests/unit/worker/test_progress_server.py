import json
from http.client import HTTPConnection
from types import SimpleNamespace

from quantcal_api.progress import PROGRESS_PATH
from quantcal_worker.stages import calibrate
from tests.support.jobs import LENGTHS
from tests.support.loopback import free_port


def get(port, path):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return json.load(response) if response.status == 200 else response.status


def test_progress_is_served_before_the_engine_starts(quantcal, job, tmp_path, monkeypatch):
    port, seen = free_port(), []

    class Watcher:
        replica = SimpleNamespace(close=lambda: None)

        def __init__(self, *_):
            assert get(port, "/") == 404

        def start(self, *_):
            seen.append(get(port, PROGRESS_PATH))

        run = flush = start

    monkeypatch.setattr(calibrate, "Rank", Watcher)
    assert quantcal("prepare", job()).exit_code == 0
    (work,) = (tmp_path / "out/work").iterdir()
    first = json.loads(next(work.glob("plan-*")).read_text())["units"][0]
    (work / "partials").mkdir()
    (work / "partials/000000.safetensors").touch()

    result = quantcal("calibrate", job(), "--progress-port", port)
    assert result.exit_code == 0, result.output
    assert seen[0] == seen[1] == {"samplesDone": sum(map(len, first["batches"]))}
    assert seen[-1].pop("tokensPerSecond") > 0
    assert seen[-1] == {"samplesDone": len(LENGTHS), "secondsLeft": 0}
    assert "GET" not in result.output
