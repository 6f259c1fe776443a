"""Times calibration beside plain vLLM prefill and AngelSlim, in one engine on one GPU.

Usage: python -m benchmarks.calibration [WORKLOAD ...] [--variants NAME ...] [--prompts N ...]
    [--profile]

The workload `tiny` also runs on a CPU.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from benchmarks import angelslim_peer
from benchmarks.workloads import DEVICE, TINY, WORKLOADS, enliven
from quantcal_api.spec import Spec
from quantcal_worker.calibration.rank import Rank
from quantcal_worker.stages.prepare import prepare

ROUNDS = 3
KERNELS_SHOWN = 12
CHOICES = WORKLOADS | {"tiny": TINY}
PLAIN = "plain prefill"
VARIANTS = {
    "search": "search on one sample in eight",
    "per-head": "search on every token, per head",
    "channels": "one in eight, with channel statistics",
    "angelslim": "AngelSlim's hooks and search",
}


def calibration_of(variant, prompts):
    sampled = {"kvCache": {"search": {"samples": max(1, prompts // 8)}}}
    return {
        "search": sampled,
        "per-head": {"kvCache": {"granularity": "per-head", "search": {}}},
        "channels": sampled | {"collect": "all"},
    }[variant]


def planned_rank(model, rows, prompts, variant, output):
    spec = Spec.model_validate(
        {
            "model": {"uri": str(model)},
            "dataset": {"uri": str(rows), "samples": prompts},
            "engine": {"device": DEVICE, "dummyWeights": True, "gpuMemoryUtilization": 0.85},
            "calibration": calibration_of(variant, prompts),
            "output": {"uri": str(output)},
        }
    )
    return Rank(prepare(spec))


@contextmanager
def hooked(rank):
    rank.replica.settings = rank.plan.engine
    yield
    rank.replica.without_hooks()


def calibrate(rank):
    """Runs the calibrate stage on a started engine, from reading tokens to the last stored unit."""
    for unit in rank.plan.units:
        rank.run(unit)
    rank.flush()


def prefill(llm, samples):
    from vllm import SamplingParams

    settings = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    llm.generate([{"prompt_token_ids": ids} for ids in samples], settings, use_tqdm=False)


def seconds(action, *arguments):
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    action(*arguments)
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def measure(name, variants, counts, profiles=False):
    counts = counts or [CHOICES[name].prompts]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model, rows, samples = replace(CHOICES[name], prompts=max(counts)).write(folder)
        host = planned_rank(model, rows, len(samples), "search", folder / "out")
        host.start()
        with closing(host.replica) as replica:
            replica.without_hooks()
            replica.llm.apply_model(enliven)
            for count in counts:
                ranks = {
                    each: planned_rank(model, rows, count, each, folder / f"{each}-{count}")
                    for each in variants
                    if each != "angelslim"
                }
                for rank in ranks.values():
                    rank.replica = replica
                times = take_turns(replica.llm, samples[:count], ranks)
                if "angelslim" in variants:
                    times["angelslim"] = [time_angelslim(replica.llm, samples[:count])]
                report(f"{name}, {count} prompts,", times)
                if profiles:
                    profile(replica.llm, samples[:count], ranks)


def time_angelslim(llm, samples):
    network = llm.apply_model(lambda model: model)[0]
    return seconds(angelslim_peer.calibrate, network, partial(prefill, llm), samples)


def take_turns(llm, samples, ranks):
    """Times the variants in turn, so that heat and clock speed treat them alike."""
    times = {variant: [] for variant in (PLAIN, *ranks)}
    for _ in range(1 + ROUNDS):
        times[PLAIN].append(seconds(prefill, llm, samples))
        for variant, rank in ranks.items():
            with hooked(rank):
                times[variant].append(seconds(calibrate, rank))
    return {variant: taken[1:] for variant, taken in times.items()}  # The first round compiles.


def profile(llm, samples, ranks):
    """Shows each variant's time that the device is idle, and the kernels that it adds."""
    taken, plain = kernel_seconds(prefill, llm, samples)
    print(f"  {PLAIN}: idle for {taken - plain.total():.3f} s of {taken:.3f} s")
    for variant, rank in ranks.items():
        with hooked(rank):
            taken, kernels = kernel_seconds(calibrate, rank)
        print(f"  {VARIANTS[variant]}: idle for {taken - kernels.total():.3f} s of {taken:.3f} s")
        for kernel, added in (kernels - plain).most_common(KERNELS_SHOWN):
            print(f"    {added:7.4f} s more in {kernel[:70]}", flush=True)


def kernel_seconds(action, *arguments):
    """Returns the time taken, and each kernel's. On a CPU, torch's operators stand for kernels."""
    activity = ProfilerActivity.CUDA if DEVICE == "cuda" else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        taken = seconds(action, *arguments)
    field = "self_device_time_total" if DEVICE == "cuda" else "self_cpu_time_total"
    return taken, Counter(
        {each.key: getattr(each, field) / 1e6 for each in profiler.key_averages()}
    )


def report(name, times):
    plain = statistics.median(times[PLAIN])
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "a CPU"
    print(f"\n{name} on {device}: median (fastest to slowest)")
    for variant, taken in times.items():
        label = VARIANTS.get(variant, variant)
        median = statistics.median(taken)
        spread = f"({min(taken):.3f} to {max(taken):.3f})"
        print(f"  {label:<40}{median:7.3f} s {spread:<20}{median / plain:6.3f}x", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(CHOICES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--prompts", nargs="+", type=int, help="by default, the workload's own")
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    options = parser.parse_args(arguments)
    if unknown := set(options.workloads) - CHOICES.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    *first, last = options.workloads or WORKLOADS
    settings = options.variants, options.prompts, options.profile
    for workload in first:
        # The end of a process is what surely frees the GPU's memory for the next workload.
        spawning = multiprocessing.get_context("spawn")
        process = spawning.Process(target=measure, args=(workload, *settings))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
    measure(last, *settings)


if __name__ == "__main__":
    main()
