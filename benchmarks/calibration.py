"""Times calibration beside plain vLLM prefill and AngelSlim, in one engine on one GPU.

Usage: python -m benchmarks.calibration [WORKLOAD ...]
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from benchmarks import angelslim_peer
from benchmarks.workloads import WORKLOADS, enliven
from quantcal_api.spec import Spec
from quantcal_worker.ranks.rank import Rank
from quantcal_worker.stages.prepare import prepare

ROUNDS = 3
PLAIN, PEER = "plain prefill", "AngelSlim's hooks and search"


def planned_rank(model, rows, prompts, kv_cache, output):
    spec = Spec.model_validate(
        {
            "model": {"uri": str(model)},
            "dataset": {"uri": str(rows), "samples": prompts},
            "engine": {"device": "cuda", "dummyWeights": True, "gpuMemoryUtilization": 0.75},
            "calibration": {"kvCache": kv_cache},
            "output": {"uri": str(output)},
        }
    )
    return Rank(spec, prepare(spec))


@contextmanager
def tapped(rank):
    rank.replica.llm.collective_rpc("attach_taps", args=(rank.plan.engine.observe_kv,))
    yield
    rank.replica.llm.collective_rpc("detach_taps")


def calibrate(rank):
    """The calibrate stage once the engine is up: from reading tokens to the last stored unit."""
    for unit in rank.plan.units:
        rank.run(unit)
    rank.flush()


def prefill(llm, samples):
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    llm.generate([{"prompt_token_ids": ids} for ids in samples], settings, use_tqdm=False)


def seconds(action, *arguments):
    torch.cuda.synchronize()
    start = time.perf_counter()
    action(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(name):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model, rows, samples = WORKLOADS[name].write(folder)
        searches = {
            "search on one sample in eight": {"search": {"samples": len(samples) // 8}},
            "search on every token, per head": {"granularity": "per-head", "search": {}},
        }
        ranks = {
            label: planned_rank(model, rows, len(samples), kv_cache, folder / f"out{number}")
            for number, (label, kv_cache) in enumerate(searches.items())
        }
        first, *others = ranks.values()
        first.start()
        for rank in others:
            rank.replica = first.replica
        llm = first.replica.llm
        llm.collective_rpc("detach_taps")
        llm.apply_model(enliven)

        # The variants take turns, so that heat and clock speed treat them alike.
        times = {label: [] for label in (PLAIN, *ranks)}
        for _ in range(1 + ROUNDS):
            times[PLAIN].append(seconds(prefill, llm, samples))
            for label, rank in ranks.items():
                with tapped(rank):
                    times[label].append(seconds(calibrate, rank))
        times = {label: taken[1:] for label, taken in times.items()}  # The first round compiles.
        network = llm.apply_model(lambda model: model)[0]
        times[PEER] = [seconds(angelslim_peer.calibrate, network, partial(prefill, llm), samples)]
        report(name, times)


def report(name, times):
    plain = statistics.median(times[PLAIN])
    print(f"\n{name} on {torch.cuda.get_device_name()}: median (fastest to slowest)")
    for label, taken in times.items():
        median = statistics.median(taken)
        spread = f"({min(taken):.3f} to {max(taken):.3f})"
        print(f"  {label:<40}{median:7.3f} s {spread:<20}{median / plain:6.3f}x", flush=True)


if __name__ == "__main__":
    for workload in sys.argv[1:] or WORKLOADS:
        # A process each, so that the GPU's memory is free again.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(workload,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
