"""However the work is spread over ranks and nodes, the statistics are the same."""

import pytest

from tests.engine.comparing import assert_same_statistics
from tests.support.isolation import isolated
from tests.support.jobs import contents, run_command, run_here, run_on_ray
from tests.support.loads import VllmLog
from tests.support.models import write_tiny_model


def test_any_dp_gives_the_same_bytes_with_one_load_a_replica_and_no_noise(job, output, model):
    verification = {"dataset": {"samples": 6}}
    path = job("qwen3_moe", "per-head", parallelism={"dataParallel": 2}, verification=verification)
    vllm_log = VllmLog(path.parent)
    log = run_command("run", path, prefix=[*vllm_log.prefix, *isolated()]).stderr
    assert vllm_log.loads(model("qwen3_moe")) == (2, 1)
    for folder in ("calibration", "model"):
        # Only this job is verified, so only its card has figures.
        found, expected = (
            contents(each / folder) | {"README.md": None}
            for each in (path.parent / "out", output("qwen3_moe", "per-head"))
        )
        assert found == expected
    ours = ("Planned", "Starting", "Calibrating", "Merging", "Quantizing", "warning: errorFeedback")
    ours += ("Loading the checkpoint", "Measuring the checkpoint", "The checkpoint will not be")
    assert [line for line in log.splitlines() if not line.startswith(ours)] == []


@pytest.mark.usefixtures("forked_tp_workers")
def test_tp_2_agrees_with_tp_1_where_every_rank_holds_the_latent_cache(job, output):
    path = job("deepseek_v3", "per-head", parallelism={"tensorParallel": 2})
    assert_same_statistics(run_here(path), output("deepseek_v3", "per-head"))


@pytest.mark.usefixtures("forked_tp_workers")
def test_tp_2_counts_a_replicated_kv_head_once(job, tmp_path):
    source = write_tiny_model(tmp_path, "qwen3", num_key_value_heads=1)
    same = {"model": {"uri": str(source)}, "dataset": {"samples": 6}}
    split, whole = (
        run_here(job("qwen3", "per-head", parallelism={"tensorParallel": size}, **same))
        for size in (2, 1)
    )
    assert_same_statistics(split, whole)


@pytest.mark.usefixtures("forked_tp_workers")
def test_expert_parallel_ranks_agree_with_tp_1(job, output):
    """The CPU's kernel leaves NaN in the rows of the other rank's experts."""
    path = job("hy3", "per-head", parallelism={"tensorParallel": 2, "expertParallel": True})
    assert_same_statistics(run_here(path), output("hy3", "per-head"))


def test_one_replica_runs_across_two_ray_nodes(job, output):
    path = job("hy3", "per-head", parallelism={"tensorParallel": 2, "gpusPerNode": 1})
    split = run_on_ray(path, *["--num-cpus=1 --num-gpus=1"] * 2)
    assert_same_statistics(split, output("hy3", "per-head"))
