"""A whole fp8-static job with default settings, against its floor and against llm-compressor.

    python -m benchmarks.whole_job [--variants plain kv] [--no-peer] [--serving] [--tiny]

Each is timed from the start of a new process to its end. `benchmarks.floor` defines the floor. The
source has Llama-3-8B's shape and random weights, so the accuracy says nothing of a real model.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import peers
from benchmarks.floor import BATCH_ROWS
from benchmarks.workloads import DEVICE, LLAMA_3_8B, TINY_LLAMA, write_llama
from tests.support.commands import run
from tests.support.jobs import QUANTCAL, report_in, run_here, write_job
from tests.support.rows import write_token_rows

VARIANTS = {"plain": "without KV scales", "kv": "with KV scales"}
FLOOR = [sys.executable, "-m", "benchmarks.floor"]
TINY_SERVING = {"requests": 1, "concurrency": 1, "inputLength": 8, "outputLength": 2}


def seconds(*command):
    os.sync()  # Nothing that an earlier command wrote may slow this one down.
    start = time.perf_counter()
    run(command, timeout=None)
    return time.perf_counter() - start


class Inputs:
    def __init__(self, folder, options):
        calibrated, held_out, self.tokens = (2, 1, 16) if options.tiny else (128, 32, 2048)
        config = TINY_LLAMA if options.tiny else LLAMA_3_8B
        self.source = write_llama(folder / "source", config, options.layers)
        self.rows = write_token_rows(folder / "rows.jsonl", [self.tokens] * calibrated)
        self.held_out = write_token_rows(folder / "held-out.jsonl", [self.tokens] * held_out, 1)
        self._samples, self._refine = (calibrated, held_out), options.refine

    def write_job(self, folder, variant, serving=None):
        calibrated, held_out = self._samples
        gate = {"uri": str(self.held_out), "samples": held_out}
        kv_cache = {} if variant == "kv" else None
        return write_job(
            folder,
            self.source,
            self.rows,
            dataset={"samples": calibrated},
            engine={"device": DEVICE, "maxBatchedTokens": BATCH_ROWS * self.tokens},
            quantization={"scheme": "fp8-static", "kvCache": kv_cache, "refine": self._refine},
            verification={"dataset": gate, "serving": serving},
        )


def measure(folder, inputs, variant, peer_python):
    ours = seconds(*QUANTCAL, "run", inputs.write_job(folder, variant))
    report = report_in(folder / "out")
    assert (report["passed"], report["served"]) == (True, True)
    print(f"fp8-static {VARIANTS[variant]}, on {DEVICE}: {ours:.1f} s, KL {report['kl']:.3g}")
    for stage in report["stages"]:
        print("  {stage}: {seconds:.1f} s, {idleGpuSeconds:.1f} idle GPU-seconds".format(**stage))

    source = inputs.source, inputs.rows
    floor = seconds(*FLOOR, folder / "out/model", inputs.held_out, "--source", *source)
    print(f"  the floor: {floor:.1f} s, of which the job takes {ours / floor:.2f}x", flush=True)
    if peer_python:
        peer = [*peer_python, "-m", "benchmarks.llm_compressor_job", *source, folder / "peer"]
        writing = seconds(*peer, *(["--kv-scales"] if variant == "kv" else []))
        evaluating = seconds(*FLOOR, folder / "peer", inputs.held_out)
        print(
            f"  llm-compressor: {writing:.1f} s and {evaluating:.1f} s to evaluate, of which the "
            f"job takes {ours / (writing + evaluating):.2f}x",
            flush=True,
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--refine", choices=["auto", "disabled"], default="auto")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tiny", action="store_true", help="a narrow model and a few short rows")
    parser.add_argument("--serving", action="store_true", help="time the last variant's serving")
    peers.add_arguments(parser)
    options = parser.parse_args(arguments)
    peer_python = None if options.no_peer else peers.python(options)
    with tempfile.TemporaryDirectory() as name:
        inputs, folder = Inputs(Path(name), options), Path(name, "job")
        for variant in options.variants:
            shutil.rmtree(folder, ignore_errors=True)
            measure(folder, inputs, variant, peer_python)
        if options.serving:
            job = inputs.write_job(folder, variant, TINY_SERVING if options.tiny else {})
            print(json.dumps(report_in(run_here(job))["serving"], indent=2))


if __name__ == "__main__":
    main()
