import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import ray_nodes, reference
from tests.support.isolation import isolated
from tests.support.jobs import QUANTCAL, artifact, contents, run_command, run_here, write_job
from tests.support.models import write_token_rows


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


def assert_same_statistics(split, whole):
    reference.assert_ranges_agree(
        reference.stored_ranges(split), reference.stored_ranges(whole), tolerance=1e-4
    )
    assert reference.stored_counts(split) == reference.stored_counts(whole)
    multipliers = "kv_scale_multipliers_per_head.json"
    assert artifact(split, multipliers) == artifact(whole, multipliers)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_tp_2_agrees_with_tp_1(job, output, family):
    path = job(family, "per-head", parallelism={"tensorParallel": 2})
    assert_same_statistics(run_here(path), output(family, "per-head"))


def test_tp_4_counts_each_of_2_replicated_heads_once_inside_a_ray_actor(job, output):
    path = job("hy3", "per-head", parallelism={"tensorParallel": 4})
    nodes = [sys.executable, ray_nodes.__file__, "--num-cpus=4", "--"]
    run_command("run", path, "--ray-address", ray_nodes.ADDRESS, prefix=[*isolated(), *nodes])
    assert_same_statistics(path.parent / "out", output("hy3", "per-head"))


def test_one_replica_runs_across_two_nodes_of_an_existing_ray_cluster(job, output):
    path = job("hy3", "per-head", parallelism={"tensorParallel": 2, "gpusPerNode": 1})
    nodes = [sys.executable, ray_nodes.__file__, *["--num-cpus=1 --num-gpus=1"] * 2, "--"]
    run_command("run", path, "--ray-address", ray_nodes.ADDRESS, prefix=[*isolated(), *nodes])
    assert_same_statistics(path.parent / "out", output("hy3", "per-head"))


def test_a_killed_rank_and_a_silent_one_each_cost_one_unit(tmp_path, model):
    """Of three ranks, the first to take a unit is stopped, and the second is killed."""
    rows = write_token_rows(tmp_path / "rows.jsonl", [64] * 96)
    clean, disturbed = (
        write_job(tmp_path / name, model("qwen3_moe"), rows, dataset={"samples": 96}, **sections)
        for name, sections in [
            ("clean", {}),
            ("disturbed", {"parallelism": {"dataParallel": 3, "unitTimeoutSeconds": 20}}),
        ]
    )
    command = [*isolated(), *QUANTCAL, "run", disturbed]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        hit = []
        for blow in (signal.SIGSTOP, signal.SIGKILL):
            hit.append(busy_rank(process, other_than=hit))
            hit[-1].send_signal(blow)
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert log.count("is lost, and the others go on") == 2
    assert "no answer in 20 s" in log
    assert contents(disturbed.parent / "out/calibration") == contents(
        run_here(clean) / "calibration"
    )


def busy_rank(process, other_than):
    while process.poll() is None:
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if child not in other_than and "Rank.run" in " ".join(child.cmdline()):
                    return child
        time.sleep(0.05)
    pytest.fail(process.stderr.read())
