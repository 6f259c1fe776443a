import numpy as np
import pytest
import torch

from benchmarks.workloads import PROMPT_TOKENS, WORKLOADS
from quantcal_worker.engine import environment
from quantcal_worker.engine.observers import torch_kernels
from quantcal_worker.engine.observers.activations import ActivationObserver, kernels_for
from quantcal_worker.engine.observers.channels import ChannelShard
from quantcal_worker.engine.observers.tally import SiteShard
from quantcal_worker.statistics import codec
from quantcal_worker.statistics.observation import Kind, Site
from tests.support.channels import observation_of
from tests.support.jobs import artifact, contents, run_command, run_here, write_job


def test_at_full_size_the_triton_path_gives_the_bytes_of_the_pytorch_path(tmp_path, monkeypatch):
    model, rows, samples = WORKLOADS["llama-3-8b"].write(tmp_path)
    triton, pytorch = (
        write_job(
            tmp_path / name,
            model,
            rows,
            dataset={"samples": len(samples)},
            engine={
                "device": "auto",
                "dummyWeights": True,
                "maxBatchedTokens": 16384,
                "gpuMemoryUtilization": 0.3,
                "args": {"kv_cache_memory_bytes": 2**32},
            },
            calibration={"collect": "all", "kvCache": {"granularity": "per-head", "search": {}}},
        )
        for name in ("triton", "pytorch")
    )
    run_command("run", triton)
    manifest = artifact(triton.parent / "out", "manifest.json")
    assert (manifest["engine"]["device"], manifest["tokens"]) == ("cuda", 32 * PROMPT_TOKENS)

    environment.configure("cuda")
    monkeypatch.setattr("quantcal_worker.engine.extension.kernels_for", lambda _: torch_kernels)
    assert contents(run_here(pytorch) / "calibration") == contents(
        triton.parent / "out/calibration"
    )


def test_the_observer_takes_no_more_device_memory_at_ten_times_the_samples():
    sites = [Site("k", Kind.KV, 8, 128, "bfloat16"), Site("experts", Kind.EXPERTS, 192)]
    device = torch.device("cuda")
    shards = [SiteShard(site, range(site.slots), channels=ChannelShard()) for site in sites]
    down = Site("down", Kind.EXPERTS, 192)
    shards.append(SiteShard(down, range(192), channels=ChannelShard(by_expert=True)))
    observer = ActivationObserver(shards, device, kernels_for(device))
    values = torch.randn(4096, 1024, device=device).bfloat16()
    ids = torch.randint(192, (4096, 8), device=device)

    def peak(batches):
        observer.begin(histograms=True, hessian=True)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_sync_debug_mode("error")  # A hook that waited for the device would raise.
        try:
            for _ in range(batches):
                observer.hold(values)
                observer.observe_routed("experts", values, ids)
                observer.release()
                observer.observe_routed("down", values, ids[:, :1])
                observer.observe_heads("k", values)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.cuda.max_memory_allocated()

    assert peak(10) == peak(100)
    assert observer.end()()["experts"].tokens.sum() == 100 * ids.numel()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [1536, 600])
@pytest.mark.parametrize("name", ["experts.gate_up_proj", "experts.down_proj"])
def test_channels_are_those_of_the_cpu_and_the_same_on_every_run(name, width, dtype):
    torch.manual_seed(0)
    # A slice of wider rows, with values whose squares float16 cannot hold.
    values = (300 * torch.randn(50_003, width + 24) + 100).to("cuda", dtype)[:, 8:-16]
    ids = torch.randint(-1, 192, (len(values), 1), dtype=torch.int32, device="cuda")
    first, second = (observation_of(name, values, ids, 192) for _ in range(2))
    assert codec.encode({name: first}) == codec.encode({name: second})

    ours, expected = first.channels, observation_of(name, values.cpu(), ids.cpu(), 192).channels
    np.testing.assert_equal(ours.amax, expected.amax)
    np.testing.assert_equal(ours.hessian.tokens, expected.hessian.tokens)
    np.testing.assert_allclose(ours.hessian.squares, expected.hessian.squares, rtol=1e-3)
    if expected.hessian.correlations is not None:
        np.testing.assert_allclose(ours.hessian.correlations, expected.hessian.correlations, atol=2)
