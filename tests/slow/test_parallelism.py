"""Wider layouts than the engine tier's give the same statistics too."""

from tests.engine.comparing import assert_same_statistics
from tests.support.jobs import run_here, run_on_ray


def test_dp_2_times_tp_2_runs_on_exactly_4_devices_beside_a_head_with_none(job, output):
    path = job("llama", "per-head", parallelism={"dataParallel": 2, "tensorParallel": 2})
    split = run_on_ray(path, "--num-cpus=2", "--num-cpus=2")
    assert_same_statistics(split, output("llama", "per-head"))


def test_tp_4_counts_each_of_2_replicated_heads_once(job, output):
    path = job("hy3", "per-head", parallelism={"tensorParallel": 4})
    assert_same_statistics(run_here(path), output("hy3", "per-head"))


def test_expert_parallel_replicas_are_independent(job, output):
    parallelism = {"dataParallel": 2, "tensorParallel": 2, "expertParallel": True}
    path = job("qwen3_moe", "per-head", parallelism=parallelism)
    split = run_on_ray(path, "--num-cpus=2", "--num-cpus=2")
    assert_same_statistics(split, output("qwen3_moe", "per-head"))
