import os
import signal
import subprocess
import time

import pytest

from tests.support import reference
from tests.support.isolation import isolated
from tests.support.jobs import QUANTCAL, artifact, contents, run_command, run_here


@pytest.mark.parametrize("replicas", [2, 3])
def test_any_dp_gives_the_same_bytes(job, output, replicas):
    path = job("llama", parallelism={"dataParallel": replicas})
    run_command("run", path, prefix=isolated())
    for folder in ("calibration", "model"):
        assert contents(path.parent / "out" / folder) == contents(output("llama") / folder)


def test_a_killed_run_resumes_and_gives_the_same_bytes(job, output):
    path = job("llama")
    work = path.parent / "out" / "work"
    with subprocess.Popen([*QUANTCAL, "run", path]) as process:
        while not list(work.glob("*/partials/*.safetensors")):
            assert process.poll() is None
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
    kept = {file: file.stat().st_mtime_ns for file in work.glob("*/partials/*.safetensors")}
    assert len(kept) < len(list(work.glob("*/units/*")))

    resumed = run_here(path)
    assert {file: file.stat().st_mtime_ns for file in kept} == kept
    for folder in ("calibration", "model"):
        assert contents(resumed / folder) == contents(output("llama") / folder)


def test_tp_2_agrees_with_tp_1(job, output):
    path = job("llama", "per-head", parallelism={"tensorParallel": 2})
    run_command("run", path)
    split, whole = path.parent / "out", output("llama", "per-head")
    reference.assert_ranges_agree(
        artifact(split, "activation_stats.json"),
        artifact(whole, "activation_stats.json"),
        tolerance=1e-4,
    )
    multipliers = "kv_scale_multipliers_per_head.json"
    assert artifact(split, multipliers) == artifact(whole, multipliers)
    counts = [artifact(folder, "manifest.json")["tokenCounts"] for folder in (split, whole)]
    assert counts[0] == counts[1]
