"""The time and peak memory of refining w4a16, against llm-compressor's GPTQ on the same tokens.

    python -m benchmarks.refinement [llama] [hy3] [--no-peer] [--tiny]

Each model has a real width, random weights and a small vocabulary. It is refined at two depths, and
Hy3 also with more experts. The peer runs the last size only. A time runs from reading the source to
the written checkpoint, and leaves out the imports.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import torch
import transformers

from benchmarks import peers
from benchmarks.workloads import DEVICE, HY3, LLAMA_3_8B, TINY_LLAMA
from quantcal_worker.planning.refinement import MOST_TOKENS
from quantcal_worker.stages.prepare import prepare
from quantcal_worker.stages.quantize import quantize
from tests.support.commands import run
from tests.support.jobs import load_spec, write_job
from tests.support.rows import write_token_rows
from tests.support.stored import prepare_and_merge

ROW_TOKENS = 2048
WIDTHS = {
    "llama": LLAMA_3_8B,
    "hy3": HY3 | {"first_k_dense_replace": 0, "moe_intermediate_size": HY3["expert_hidden_dim"]},
}
SIZES = {"llama": [(8, 0), (16, 0)], "hy3": [(4, 16), (8, 16), (1, 192)]}
"""The layers and the experts of each run."""
NARROW = {key: TINY_LLAMA[key] for key in ("hidden_size", "intermediate_size")} | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "expert_hidden_dim": 128,
    "moe_intermediate_size": 128,
}


def write_source(folder, width, layers, experts, *, tiny):
    settings = WIDTHS[width] | {"num_hidden_layers": layers, "vocab_size": 4096}
    if experts:
        settings |= {"num_experts": experts, "mlp_layer_types": ["sparse"] * layers}
    config = transformers.AutoConfig.for_model(**settings | (NARROW if tiny else {}))
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def plan(folder, source, rows, samples):
    """The statistics are made up, since refinement takes its own."""
    engine = {"device": DEVICE}
    few = write_token_rows(folder / "few.jsonl", [256])
    sections = {"engine": engine, "verification": {"enabled": False}}
    quantization = {"scheme": "w4a16", "refine": "disabled"}
    first = write_job(
        folder / "first", source, few, dataset={"samples": 1}, quantization=quantization, **sections
    )
    prepare_and_merge(first)
    sections |= {
        "dataset": {"samples": samples},
        "calibration": {"from": str(folder / "first/out/calibration")},
        "quantization": quantization | {"refine": "enabled"},
    }
    prepare(load_spec(job := write_job(folder / "job", source, rows, **sections)))
    return job


def refine(job):
    """Runs in a process of its own. Returns the seconds, and the device's and the host's GiB."""
    # The peer's imports take these in too, before its clock starts.
    for module in ("transformers.modeling_utils", "quantcal_worker.refinement.refiner"):
        import_module(module)

    start = time.perf_counter()
    quantize(load_spec(job))
    seconds = time.perf_counter() - start
    host = int(re.search(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return seconds, torch.cuda.max_memory_allocated() / 2**30, host / 2**20


def measure(folder, width, size, options, peer_python):
    source = write_source(folder / "source", width, *size, tiny=options.tiny)
    lengths = [32] * 4 if options.tiny else [ROW_TOKENS] * (MOST_TOKENS // ROW_TOKENS)
    rows = write_token_rows(folder / "rows.jsonl", lengths)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        ours, device, host = process.submit(
            refine, plan(folder, source, rows, len(lengths))
        ).result()
    print(
        f"{width}, {size[0]} layers, {size[1]} experts, {sum(lengths):,} tokens, on {DEVICE}: "
        f"{ours:.1f} s, with {device:.2f} GiB of the GPU and {host:.2f} GiB of the host",
        flush=True,
    )
    if not peer_python:
        return
    peer = [*peer_python, "-m", "benchmarks.llm_compressor_job", source, rows, folder / "peer"]
    # By default it sends every token through every expert.
    for tokens in ("all", "routed") if size[1] else ("all",):
        theirs = float(run([*peer, f"--gptq={tokens}"], timeout=None).stdout.split()[-1])
        print(f"  llm-compressor, {tokens} tokens: {theirs:.1f} s, or {theirs / ours:.1f}x")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("widths", nargs="*", metavar="WIDTH", help=", ".join(WIDTHS))
    parser.add_argument("--tiny", action="store_true", help="narrow models and a few short rows")
    peers.add_arguments(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.widths) - WIDTHS.keys():
        sys.exit(f"there is no width {unknown.pop()}")
    peer_python = None if options.no_peer else peers.python(options)
    for width in options.widths or WIDTHS:
        for size in SIZES[width]:
            with tempfile.TemporaryDirectory() as folder:
                is_last = size == SIZES[width][-1]
                measure(Path(folder), width, size, options, peer_python if is_last else None)


if __name__ == "__main__":
    main()
